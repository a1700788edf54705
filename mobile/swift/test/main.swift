// swift-test FILE OUTPUTS FILE OUTPUTS. Runs the kept files of versions 1 and 2 through the Swift wrapper.

import ExCubecl
import Foundation

func refused(_ words: String, _ call: () throws -> Any) {
    do {
        _ = try call()
        fatalError("not refused: \(words)")
    } catch {
        precondition("\(error)".contains(words), "\(error)")
    }
}

func liveBytes() -> Int {
    var (live, pooled) = (0, 0)
    precondition(ex_cubecl_memory(Device.cpu.rawValue, &live, &pooled) == 0)
    return live
}

func test(file: URL, expected: Data) throws {
    let program = try Program(contentsOf: file)
    precondition(program.inputs.map(\.shape) == [[8], [8, 16]] && program.inputs.map(\.type) == [.s32, .f32])
    let ids = try Buffer((0..<8).map { Int32($0 * 3 % 10) }, shape: [8], type: .s32)
    let x = try Buffer((0..<128).map { Float($0 % 7 - 3) / 4 }, shape: [8, 16], type: .f32)
    let filled = try program.outputs.map { try Buffer(zeros: $0.shape, type: $0.type) }
    for results in [try program.run([ids, x]), try program.run([ids, x], into: filled)] {
        let (y, order) = (try results[0].read(as: Float.self), try results[1].read(as: UInt8.self))
        let floats = expected.prefix(512).withUnsafeBytes { Array($0.bindMemory(to: Float.self)) }
        precondition(y.count == 128 && zip(y, floats).allSatisfy { abs($0 - $1) <= 1e-5 })
        precondition(order == Array(expected.suffix(40)))
    }
    refused("expected 2 inputs") { try program.run([ids]) }
    refused("expected input 0 to be") { try program.run([x, x]) }
    refused("bytes") { try Buffer([Float]([1, 2]), shape: [3], type: .f32) }
    refused("cannot read") { try Program(contentsOf: URL(fileURLWithPath: "missing.excubecl")) }
}

func testEntries(file: URL, expected: Data) throws {
    let sums = expected.withUnsafeBytes { Array($0.bindMemory(to: Float.self)) }
    let model = try Program(contentsOf: file)
    let (prefill, decode, state) = (try model.entry("prefill"), try model.entry("decode"), try ProgramState(model))
    precondition(model.entryNames == ["prefill", "decode"] && model.stateNames == ["cache.offset", "cache.rows"])
    precondition(decode.inputNames == ["cache.offset", "cache.rows", "gain", "ids"] && decode.inputs[3].shape == [1])
    let gain = try Buffer([Float(0.5)], shape: [], type: .f32)
    let inputs = { (ids: [Int32]) in ["ids": try Buffer(ids, shape: [ids.count], type: .s32), "gain": gain] }

    let first = try prefill.run(inputs([1, 4, 7, 2]), state: state)
    let (earlier, kept) = (try state.copy(), try first["sums"]!.read(as: Float.self))
    precondition(first.count == 1 && kept == Array(sums[0..<64]))
    refused("expected input ids to be a s32[1]") { try decode.run(inputs([1, 2]), state: state) }
    refused("the input gain is missing") { try decode.run(["ids": inputs([1])["ids"]!], state: state) }
    refused("there is no input \"idz\"") { try decode.run(["idz": gain], state: state) }
    refused("several entries") { try model.run(inputs([1]), state: state) }
    refused("there is no entry") { try model.entry("encode") }
    for (step, id, state) in [(1, Int32(5), state), (2, 9, state), (1, 5, earlier)] {
        let found = try decode.run(inputs([id]), state: state, into: first)["sums"]!.read(as: Float.self)
        precondition(found == Array(sums[64 * step..<64 * (step + 1)]))
    }
    let offset = try state.read("cache.offset").read(as: Int32.self)
    precondition(offset == [6])
}

let paths = CommandLine.arguments.dropFirst().map { URL(fileURLWithPath: $0) }
try test(file: paths[0], expected: Data(contentsOf: paths[1]))
try testEntries(file: paths[2], expected: Data(contentsOf: paths[3]))
precondition(liveBytes() == 0)
