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

/// A file from `ExCubecl.export`. Any number of threads may run it at once.
public final class Program: Sendable {
    public let handle: ex_cubecl_program_handle_t
    public let inputs: [TensorInfo]
    public let outputs: [TensorInfo]

    /// Maps the file, which must not be written to while the program lives.
    public init(contentsOf url: URL, device: Device = .cpu) throws {
        let handle = try check(handle: ex_cubecl_program_load(url.path, device.rawValue))
        var inputCount = 0
        var outputCount = 0
        try check(status: ex_cubecl_program_counts(handle, &inputCount, &outputCount))
        self.handle = handle
        self.inputs = try (0..<inputCount).map { at in try TensorInfo { ex_cubecl_program_input(handle, at, $0) } }
        self.outputs = try (0..<outputCount).map { at in try TensorInfo { ex_cubecl_program_output(handle, at, $0) } }
    }

    deinit {
        ex_cubecl_program_free(handle)
    }

    /// Fills and gives `filled`, or else gives new buffers.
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
