package org.excubecl

import java.io.File
import java.nio.ByteBuffer

/** ProgramTest FILE OUTPUTS. Runs the kept version 1 file through the Kotlin wrapper. */
fun main(arguments: Array<String>) {
    val program = Program(File(arguments[0]))
    check(program.inputs[1] == TensorInfo(ElementType.F32, listOf(8L, 16L), 512))
    val inputs = program.inputs.map { it.allocate() }
    repeat(8) { inputs[0].putInt(it * 3 % 10) }
    check(program.use { it.run(inputs) }[1] == ByteBuffer.wrap(File(arguments[1]).readBytes(), 512, 40))
    check(runCatching { program.run(inputs) }.exceptionOrNull() is IllegalStateException)
}
