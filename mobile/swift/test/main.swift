// swift-test FILE OUTPUTS. Runs the kept version 1 file through the Swift wrapper.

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

let paths = CommandLine.arguments.dropFirst().map { URL(fileURLWithPath: $0) }
try test(file: paths[0], expected: Data(contentsOf: paths[1]))
precondition(liveBytes() == 0)
