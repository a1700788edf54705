package org.excubecl

import java.io.File
import java.nio.ByteBuffer

/** ProgramTest FILE OUTPUTS FILE OUTPUTS. Runs the kept files of versions 1 and 2 through the Kotlin wrapper. */
fun main(arguments: Array<String>) {
    val program = Program(File(arguments[0]))
    check(program.inputs[1] == TensorInfo(ElementType.F32, listOf(8L, 16L), 512))
    val inputs = program.inputs.map { it.allocate() }
    repeat(8) { inputs[0].putInt(it * 3 % 10) }
    check(program.use { it.run(inputs) }[1] == ByteBuffer.wrap(File(arguments[1]).readBytes(), 512, 40))
    check(runCatching { program.run(inputs) }.exceptionOrNull() is IllegalStateException)
    Program(File(arguments[2])).use { testEntries(it, File(arguments[3]).readBytes()) }
}

private fun testEntries(model: Program, sums: ByteArray) {
    check(model.entryNames == listOf("prefill", "decode") && model.stateNames == listOf("cache.offset", "cache.rows"))
    val (prefill, decode) = model.entryNames.map(model::entry)
    val state = model.newState()
    fun inputs(entry: Program, vararg ids: Int) = mapOf(
        "ids" to entry.input("ids").allocate().apply { ids.forEach(::putInt) },
        "gain" to entry.input("gain").allocate().putFloat(0.5f),
    )
    fun after(step: Int) = mapOf("sums" to ByteBuffer.wrap(sums, 256 * step, 256))
    fun refused(words: String, call: () -> Any) = check(words in runCatching(call).exceptionOrNull()!!.message!!)

    check(prefill.run(inputs(prefill, 1, 4, 7, 2), state) == after(0))
    val earlier = state.copy()
    refused("4 bytes for ids, got 16") { decode.run(inputs(prefill), state) }
    refused("the input gain is missing") { decode.run(inputs(decode) - "gain", state) }
    refused("there is no input \"idz\"") { decode.run(mapOf("idz" to ByteBuffer.allocateDirect(4)), state) }
    refused("several entries") { model.run(inputs(decode), state) }
    refused("there is no entry") { model.entry("encode") }
    check(decode.run(inputs(decode, 5), state) == after(1))
    check(decode.run(inputs(decode, 9), state) == after(2))
    check(decode.run(inputs(decode, 5), earlier) == after(1))
    check(state.read("cache.offset").int == 6)
    listOf(prefill, decode, state, earlier).forEach(AutoCloseable::close)
}
