package org.excubecl

import java.io.File
import java.nio.ByteBuffer
import java.nio.ByteOrder

/** In the order of the C library's values. */
enum class Device { CPU, GPU }

/** In the order of the C library's values. */
enum class ElementType { F32, F64, S32, S64, U32, U8, S8, S16, U16, U64, F16, BF16, F8E5M2, F8E4M3, S2, S4, U2, U4, C64, C128 }

/** A dense, row-major tensor of [size] bytes. */
data class TensorInfo(val type: ElementType, val shape: List<Long>, val size: Long) {
    /** Memory for it, which runs use in place. */
    fun allocate(): ByteBuffer = ByteBuffer.allocateDirect(Math.toIntExact(size)).order(ByteOrder.nativeOrder())
}

/**
 * A file from `ExCubecl.export`. Any number of threads may run it at once.
 *
 * The library's errors are thrown as [IllegalStateException].
 */
class Program private constructor(private val handle: Long) : AutoCloseable {
    /** Maps the file, which must not be written to while the program is open. */
    constructor(file: File, device: Device = Device.CPU) : this(Native.load(file.path.toByteArray(), device.ordinal))

    /** Uses the whole of a direct buffer in place, such as an asset from `FileChannel.map`. */
    constructor(bytes: ByteBuffer, device: Device = Device.CPU) : this(Native.wrap(bytes, device.ordinal))

    val inputs: List<TensorInfo> = describe(outputs = false)
    val outputs: List<TensorInfo> = describe(outputs = true)

    /** Fills and gives [into]. Each buffer is direct, and its capacity is its tensor's size. */
    fun run(inputs: List<ByteBuffer>, into: List<ByteBuffer> = outputs.map { it.allocate() }): List<ByteBuffer> {
        require(into.none { it.isReadOnly }) { "an output is read-only" }
        Native.run(handle, inputs.toTypedArray(), into.toTypedArray())
        return into
    }

    /** Runs that have begun still finish. */
    override fun close() = Native.free(handle)

    private fun describe(outputs: Boolean) = List(Native.count(handle, outputs)) { index ->
        val numbers = Native.describe(handle, outputs, index)
        TensorInfo(ElementType.values()[numbers[0].toInt()], numbers.drop(2), numbers[1])
    }
}
