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

/** What a file was exported with as `state:`, such as a model's cache. Runs update it in place, one at a time. */
class ProgramState internal constructor(internal val handle: Long) : AutoCloseable {
    /** The two share each tensor until a run updates it. */
    fun copy() = ProgramState(Native.copyState(handle))

    /** A copy of the present contents of one of its tensors. */
    fun read(name: String): ByteBuffer =
        ByteBuffer.wrap(Native.readState(handle, name.toByteArray())).order(ByteOrder.nativeOrder())

    override fun close() = Native.freeState(handle)
}

/**
 * A file from `ExCubecl.export`, or one of its entries. Any number of threads may run it at once.
 *
 * The library's errors are thrown as [IllegalStateException].
 */
class Program private constructor(private val handle: Long) : AutoCloseable {
    /** Maps the file, which must not be written to while the program is open. */
    constructor(file: File, device: Device = Device.CPU) : this(Native.load(file.path.toByteArray(), device.ordinal))

    /** Uses the whole of a direct buffer in place, such as an asset from `FileChannel.map`. */
    constructor(bytes: ByteBuffer, device: Device = Device.CPU) : this(Native.wrap(bytes, device.ordinal))

    val entryNames: List<String> = names(Native.ENTRIES)

    /** The inputs and outputs that a [ProgramState] holds. */
    val stateNames: List<String> = names(Native.STATE)

    /** These four are empty for a file of several entries: choose one with [entry]. */
    val inputNames: List<String> = names(Native.INPUTS)
    val outputNames: List<String> = names(Native.OUTPUTS)
    val inputs: List<TensorInfo> = inputNames.indices.map { describe(isOutput = false, it) }
    val outputs: List<TensorInfo> = outputNames.indices.map { describe(isOutput = true, it) }

    /** One entry, which shares the file's weights. The two are closed apart, in any order. */
    fun entry(name: String) = Program(Native.entry(handle, name.toByteArray()))

    /** Zeros. It serves every entry of the file. */
    fun newState() = ProgramState(Native.newState(handle))

    fun input(name: String): TensorInfo = find("input", name, inputNames, inputs)

    fun output(name: String): TensorInfo = find("output", name, outputNames, outputs)

    /** Runs it by name. Fills and gives [into], which by default has each output that [state] does not keep. */
    fun run(
        inputs: Map<String, ByteBuffer>,
        state: ProgramState? = null,
        into: Map<String, ByteBuffer> =
            (if (state == null) outputNames else outputNames - stateNames.toSet())
                .associateWith { output(it).allocate() },
    ): Map<String, ByteBuffer> {
        into.forEach { (name, buffer) -> require(!buffer.isReadOnly) { "the output $name is read-only" } }
        val (inputKeys, outputKeys) = listOf(inputs, into).map { it.keys.map(String::toByteArray).toTypedArray() }
        Native.runNamed(
            handle, state?.handle ?: 0, inputKeys, inputs.values.toTypedArray(), outputKeys, into.values.toTypedArray()
        )
        return into
    }

    /** Runs it on all its inputs in order. Fills and gives [into]. Each buffer is direct, and its capacity is its tensor's size. */
    fun run(inputs: List<ByteBuffer>, into: List<ByteBuffer> = outputs.map { it.allocate() }): List<ByteBuffer> {
        require(into.none { it.isReadOnly }) { "an output is read-only" }
        Native.run(handle, inputs.toTypedArray(), into.toTypedArray())
        return into
    }

    /** Runs that have begun still finish. */
    override fun close() = Native.free(handle)

    private fun names(list: Int) =
        generateSequence(0) { it + 1 }.map { Native.name(handle, list, it) }.takeWhile { it != null }
            .map(::String).toList()

    private fun find(noun: String, name: String, names: List<String>, tensors: List<TensorInfo>) =
        requireNotNull(tensors.getOrNull(names.indexOf(name))) { "there is no $noun \"$name\" among $names" }

    private fun describe(isOutput: Boolean, index: Int): TensorInfo {
        val numbers = Native.describe(handle, isOutput, index)
        return TensorInfo(ElementType.values()[numbers[0].toInt()], numbers.drop(2), numbers[1])
    }
}
