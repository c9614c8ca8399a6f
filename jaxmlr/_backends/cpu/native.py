"""From a kernel to machine code that XLA calls: each thread's share of the work, and XLA's calling convention.

A kernel's first operand is the table of `layout.py`. Its results are its sums, and scratch for each thread.
"""

import ctypes
import functools
import hashlib
import threading

import jax
import llvmlite.binding as llvm
from llvmlite import ir

from jaxmlr._backends.cpu.code import INT32, POINTER, Code, Value
from jaxmlr._backends.cpu.kernel import Kernel, Operand, Share, clear
from jaxmlr._backends.cpu.layout import Place, Schedule
from jaxmlr._backends.cpu.processor import Processor
from jaxmlr._backends.cpu.team import emit_member, emit_team

# Positions, in words, within the structures of XLA's ffi/api/c_api.h, whose major version fixes them.
_FRAME_EXTENSION, _FRAME_OPERANDS, _FRAME_RESULTS, _BUFFER_DATA = 1, 9, 14, 3
_EXTENSION_METADATA, _METADATA_VERSION, _METADATA_TRAITS = 3, 3, 4
_API_VERSION = 0 | 3 << 32  # major and minor


def scratch_per_thread(kernel: Kernel) -> int:
    """The kernel's own, after room for a slab's sums."""
    return kernel.shape[0] * kernel.shape[1] + kernel.scratch + kernel.spare


class _Frame:
    """What XLA has passed."""

    def __init__(self, frame: Value, kernel: Kernel) -> None:
        self.code, self.frame, self.kernel = frame.code, frame, kernel
        self.size, self.lanes = kernel.shape[0] * kernel.shape[1], kernel.processor.lanes
        self.table = self._buffer(_FRAME_OPERANDS, 0)
        self.threads, self.slabs, self.problems, self.samples = map(self.table.word, range(len(Schedule._fields)))

    def _buffer(self, field: int, index: int) -> Value:
        return self.frame.word(field, POINTER).word(index, POINTER).word(_BUFFER_DATA, POINTER)

    def operand(self, index: int, problem: Value) -> Operand:
        place = self.table + 8 * (len(Schedule._fields) + index * len(Place._fields))
        start = place.word(0, POINTER).where(place.word(0).compare("!=", 0), self._buffer(_FRAME_OPERANDS, index + 1))
        return Operand(start + problem * place.word(1), place.word(2), place.word(3))

    def result(self, problem: Value) -> Value:
        return self._buffer(_FRAME_RESULTS, 0) + problem * (8 * self.size)

    def scratch(self, thread: Value) -> Value:
        return self._buffer(_FRAME_RESULTS, 1) + thread * (8 * scratch_per_thread(self.kernel))


def _emit_share(kernel: Kernel, operands: int, call_frame: Value, thread: Value) -> None:
    """Work through one thread's slabs."""
    code, frame = call_frame.code, _Frame(call_frame, kernel)
    items, scratch = frame.problems * frame.slabs, frame.scratch(thread)
    clear(scratch + 8 * frame.size, kernel.scratch, frame.lanes)  # padding is multiplied too, and must not be slow
    for item in code.range(items * thread // frame.threads, items * (thread + 1) // frame.threads):
        problem, part = item // frame.slabs, item % frame.slabs
        first, stop = (frame.samples * at // frame.slabs for at in (part, part + 1))
        share = Share(code, [frame.operand(index, problem) for index in range(operands)], first, stop)
        sums = frame.result(problem).where(part.compare("==", 0), scratch)
        clear(sums, frame.size, frame.lanes)
        kernel.emit(share, sums, scratch + 8 * frame.size)
        with code.when(frame.slabs.compare("==", 1)):
            kernel.finish(sums)


def _emit_handler(code: Code, kernel: Kernel, member: ir.Function) -> None:
    with code.when(code.argument.word(_FRAME_EXTENSION).compare("!=", 0)):  # XLA only asks for our version
        metadata = code.argument.word(_FRAME_EXTENSION, POINTER).word(_EXTENSION_METADATA, POINTER)
        (metadata + 8 * _METADATA_VERSION).store(code.index(_API_VERSION))
        (metadata + 8 * _METADATA_TRAITS).store(Value(code, INT32(0)))
        code.builder.ret(POINTER(None))

    frame = _Frame(code.argument, kernel)
    emit_team(code.argument, frame.threads, member)
    with code.when(frame.slabs.compare(">", 1)):
        for problem in code.range(0, frame.problems):
            for part in code.range(1, frame.slabs):
                other = frame.scratch(problem * frame.slabs + part)
                kernel.join(frame.result(problem), other, other + 8 * frame.size)
            kernel.finish(frame.result(problem))


def machine_code(kernel: Kernel, operands: int, name: str) -> bytes:
    """An object file for the kernel's processor, whose function `name` is an XLA handler."""
    module, machine = ir.Module(), _target_machine(kernel.processor)
    with Code(module, f"{name}_member") as member:
        emit_member(member, functools.partial(_emit_share, kernel, operands))
    with Code(module, name) as handler:
        _emit_handler(handler, kernel, member.function)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    parsed = llvm.parse_assembly(str(module), llvm.create_context())
    # The loops are already as they should be, and LLVM's whole pipeline would take several times as long.
    passes = llvm.create_new_module_pass_manager()
    for name in ("sroa", "instruction_combine", "simplify_cfg", "loop_rotate"):
        getattr(passes, f"add_{name}_pass")()
    passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(1)))
    return machine.emit_object(parsed)


_lock = threading.Lock()
_targets: set[str] = set()


def target(kernel: Kernel, operands: int) -> str:
    """The name under which XLA knows the kernel. It is the same in every run, so programs can be kept on disk."""
    name = f"jaxmlr_{type(kernel).__name__}_{hashlib.sha256(repr(kernel).encode()).hexdigest()[:24]}"
    with _lock:
        if name not in _targets:
            engine = _engine()
            engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code(kernel, operands, name)))
            engine.finalize_object()
            handler = ctypes.cast(engine.get_function_address(name), ctypes.CFUNCTYPE(None))
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
            _targets.add(name)
    return name


def _target_machine(processor: Processor) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(processor.triple).create_target_machine(
        processor.name, processor.features, opt=2, jit=True
    )


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    """It holds every kernel, since XLA cannot be made to forget a target."""
    llvm.initialize_native_target()
    machine = llvm.Target.from_default_triple().create_target_machine()
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
