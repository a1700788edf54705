// Buffers and programs as objects. The rest of the C library is exported too, and takes their handles.

@_exported import CExCubecl
import Foundation

public struct ExCubeclError: Error, CustomStringConvertible {
    public let description: String

    /// The calling thread's last failure.
    static func last() -> ExCubeclError {
        var message = [CChar](repeating: 0, count: ex_cubecl_last_error(nil, 0) + 1)
        let length = ex_cubecl_last_error(&message, message.count)
        let bytes = message.prefix(length).map { UInt8(bitPattern: $0) }
        return ExCubeclError(description: String(decoding: bytes, as: UTF8.self))
    }
}

private func check(status: Int32) throws {
    if status != 0 { throw ExCubeclError.last() }
}

private func check(handle: UInt64) throws -> UInt64 {
    if handle == 0 { throw ExCubeclError.last() }
    return handle
}

/// In the order of the C library's values.
public enum Device: Int32, Sendable {
    case cpu, gpu
}

/// In the order of the C library's values.
public enum ElementType: Int32, Sendable {
    case f32, f64, s32, s64, u32, u8, s8, s16, u16, u64, f16, bf16, f8e5m2, f8e4m3, s2, s4, u2, u4, c64, c128
}

/// A dense, row-major tensor of `size` bytes.
public struct TensorInfo: Equatable, Sendable {
    public let type: ElementType
    public let shape: [Int]
    public let size: Int

    fileprivate init(asking describe: (UnsafeMutablePointer<ex_cubecl_tensor_info_t>) -> Int32) throws {
        var info = ex_cubecl_tensor_info_t()
        try check(status: describe(&info))
        guard let type = ElementType(rawValue: info.dtype) else {
            throw ExCubeclError(description: "the library has an element type that this wrapper lacks")
        }
        let rank = info.ndim
        self.type = type
        self.shape = withUnsafeBytes(of: info.shape) { Array($0.bindMemory(to: Int.self).prefix(rank)) }
        self.size = info.size
    }
}

public final class Buffer: Sendable {
    public let handle: ex_cubecl_buffer_handle_t

    fileprivate init(handle: UInt64) {
        self.handle = handle
    }

    public convenience init(zeros shape: [Int], type: ElementType, device: Device = .cpu) throws {
        self.init(handle: try check(handle: ex_cubecl_buffer_zeros(shape, shape.count, type.rawValue, device.rawValue)))
    }

    public convenience init<T: Numeric>(_ elements: [T], shape: [Int], type: ElementType, device: Device = .cpu) throws {
        try self.init(zeros: shape, type: type, device: device)
        try write(elements)
    }

    deinit {
        ex_cubecl_buffer_free(handle)
    }

    public func info() throws -> TensorInfo {
        try TensorInfo { ex_cubecl_buffer_info(handle, $0) }
    }

    /// Replaces the contents with exactly as many bytes.
    public func write<T: Numeric>(_ elements: [T]) throws {
        try elements.withUnsafeBytes {
            try check(status: ex_cubecl_buffer_write(handle, $0.bindMemory(to: UInt8.self).baseAddress, $0.count))
        }
    }

    /// The contents' bytes as numbers of the given type.
    public func read<T: Numeric>(as _: T.Type) throws -> [T] {
        var elements = [T](repeating: 0, count: try info().size / MemoryLayout<T>.stride)
        try elements.withUnsafeMutableBytes {
            try check(status: ex_cubecl_buffer_read(handle, $0.bindMemory(to: UInt8.self).baseAddress, $0.count))
        }
        return elements
    }
}

/// Asks for names from 0 on, until there is none.
private func names(_ name: (Int) -> UnsafePointer<CChar>?) -> [String] {
    var names: [String] = []
    while let next = name(names.count) { names.append(String(cString: next)) }
    return names
}

/// What a file was exported with as `state:`, such as a language model's cache. Runs update it in place, one at a time.
public final class ProgramState: Sendable {
    public let handle: ex_cubecl_state_handle_t

    private init(handle: UInt64) {
        self.handle = handle
    }

    /// Zeros. It serves every entry of the program's file.
    public convenience init(_ program: Program) throws {
        self.init(handle: try withExtendedLifetime(program) { try check(handle: ex_cubecl_state_new(program.handle)) })
    }

    deinit {
        ex_cubecl_state_free(handle)
    }

    /// The two share each tensor until a run updates it.
    public func copy() throws -> ProgramState {
        try withExtendedLifetime(self) { ProgramState(handle: try check(handle: ex_cubecl_state_copy(handle))) }
    }

    /// The present contents of one of its tensors.
    public func read(_ name: String) throws -> Buffer {
        try withExtendedLifetime(self) { Buffer(handle: try check(handle: ex_cubecl_state_read(handle, name))) }
    }
}

/// A file from `ExCubecl.export`, or one of its entries. Any number of threads may run it at once.
public final class Program: Sendable {
    public let handle: ex_cubecl_program_handle_t
    public let entryNames: [String]
    /// The inputs and outputs that a `ProgramState` holds.
    public let stateNames: [String]
    /// These four are empty for a file of several entries: choose one with `entry(_:)`.
    public let inputs: [TensorInfo]
    public let outputs: [TensorInfo]
    public let inputNames: [String]
    public let outputNames: [String]

    private init(handle: UInt64) throws {
        self.handle = handle
        self.entryNames = names { ex_cubecl_program_entry_name(handle, $0) }
        self.stateNames = names { ex_cubecl_program_state_name(handle, $0) }
        self.inputNames = names { ex_cubecl_program_input_name(handle, $0) }
        self.outputNames = names { ex_cubecl_program_output_name(handle, $0) }
        self.inputs = try inputNames.indices.map { at in try TensorInfo { ex_cubecl_program_input(handle, at, $0) } }
        self.outputs = try outputNames.indices.map { at in try TensorInfo { ex_cubecl_program_output(handle, at, $0) } }
    }

    /// Maps the file, which must not be written to while the program lives.
    public convenience init(contentsOf url: URL, device: Device = .cpu) throws {
        try self.init(handle: try check(handle: ex_cubecl_program_load(url.path, device.rawValue)))
    }

    deinit {
        ex_cubecl_program_free(handle)
    }

    /// One entry, which shares the file's weights.
    public func entry(_ name: String) throws -> Program {
        try withExtendedLifetime(self) { try Program(handle: check(handle: ex_cubecl_program_entry(handle, name))) }
    }

    /// Runs it by name. Fills and gives `filled`, or else gives each output that `state` does not keep.
    @discardableResult
    public func run(
        _ arguments: [String: Buffer], state: ProgramState? = nil, into filled: [String: Buffer]? = nil
    ) throws -> [String: Buffer] {
        let kept = Set(state == nil ? [] : stateNames)
        let wanted = filled.map { Array($0.keys) } ?? outputNames.filter { !kept.contains($0) }
        let given = arguments.map { ex_cubecl_named_buffer_t(name: strdup($0.key), buffer: $0.value.handle) }
        var results = wanted.map { ex_cubecl_named_buffer_t(name: strdup($0), buffer: filled?[$0]?.handle ?? 0) }
        defer { (given + results).forEach { free(UnsafeMutablePointer(mutating: $0.name)) } }
        try withExtendedLifetime((self, arguments, state, filled)) {
            let held = state?.handle ?? 0
            try check(status: ex_cubecl_program_run_named(handle, held, given, given.count, &results, wanted.count))
        }
        return filled ?? Dictionary(uniqueKeysWithValues: zip(wanted, results.map { Buffer(handle: $0.buffer) }))
    }

    /// Runs it on all its inputs in order. Fills and gives `filled`, or else gives new buffers.
    @discardableResult
    public func run(_ arguments: [Buffer], into filled: [Buffer]? = nil) throws -> [Buffer] {
        var results = filled?.map(\.handle) ?? [UInt64](repeating: 0, count: outputs.count)
        let count = results.count
        // A handle does not keep its buffer alive.
        try withExtendedLifetime((self, arguments, filled)) {
            try check(status: ex_cubecl_program_run(handle, arguments.map(\.handle), arguments.count, &results, count))
        }
        return filled ?? results.map { Buffer(handle: $0) }
    }
}
