"""What the library needs of JAX's unstable names, each shown alone, and the devices that it builds on them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

from jaxmlr._jax import programs, unstable
from jaxmlr._jax.batching import has_moved, in_any_problem, keep_or_redo
from jaxmlr._jax.bits import to_host
from jaxmlr._jax.machine import default_machine
from jaxmlr._jax.seal import sealed, stow
from jaxmlr._jax.student import two_sided_p


@sealed("no derivative here")
def _third(machine, values):
    return stow(values.astype(machine.widest) / 3), jnp.int32(machine.members)


def test_a_sealed_call_computes_in_float64_and_knows_its_vmaps():
    thirds, members = jax.jit(jax.vmap(jax.vmap(_third)))(jnp.ones((2, 3)))
    assert (to_host(thirds) == 1 / 3).all() and (members == 6).all()
    assert not jax.config.jax_enable_x64


def test_a_sealed_call_refuses_a_derivative():
    with pytest.raises(TypeError, match="no derivative here"):
        jax.jvp(_third, (1.0,), (1.0,))


def test_a_sealed_call_varies_as_its_operands_do_inside_shard_map():
    mesh = jax.make_mesh((2,), ("a",), devices=jax.devices("cpu")[:2])
    values = jax.device_put(jnp.arange(2.0), jax.NamedSharding(mesh, jax.P("a")))
    thirds = jax.jit(jax.shard_map(lambda a: _third(a)[0], mesh=mesh, in_specs=jax.P("a"), out_specs=jax.P("a")))
    assert to_host(thirds(values)).tolist() == [0, 1 / 3]


def test_the_backend_names_the_platform():
    assert (
        default_machine().platform in {"cpu": ["cpu"], "gpu": ["cuda", "rocm"], "tpu": ["tpu"]}[jax.default_backend()]
    )


def test_a_tracer_is_told_from_an_array():
    assert jax.jit(lambda a: isinstance(a, unstable.Tracer))(1.0) and not isinstance(jnp.ones(1), unstable.Tracer)


def test_a_condition_stays_a_condition_under_vmap():
    def halve_odd(k):
        return keep_or_redo(k % 2 == 0, k, lambda: k // 2)

    assert jax.vmap(halve_odd)(jnp.arange(4)).tolist() == [0, 0, 2, 1]
    assert "stablehlo.case" in jax.jit(jax.vmap(halve_odd)).lower(jnp.arange(4)).as_text()
    assert jax.vmap(in_any_problem, out_axes=None)(jnp.array([False, True]))


def test_a_rule_can_tell_which_arguments_move():
    @jax.custom_jvp
    def pair(a, b):
        return a, b

    def rule(primals, tangents):
        moved = jnp.float32(sum(map(has_moved, tangents)))
        return primals, (moved * tangents[0], unstable.zero_from_primal(primals[1], symbolic_zeros=True))

    pair.defjvp(rule, symbolic_zeros=True)
    assert jax.jvp(lambda a: pair(a, 5.0), (1.0,), (1.0,))[1] == (1, 0)


def test_a_layout_constraint_reaches_the_program():
    program = jax.jit(lambda a: unstable.with_layout_constraint(a, unstable.MemoryLayout(major_to_minor=(0, 1))))
    assert "LayoutConstraint" in program.lower(jnp.ones((2, 2))).as_text()


def test_programs_are_released_when_the_ledger_is_full(monkeypatch):
    monkeypatch.setattr(programs, "ledger", programs._Ledger())
    traces = []
    double = programs.program(lambda a: traces.append(a) or 2 * a)
    assert double(1.0) == double(1.0) == 2 and len(traces) == 1
    programs.ledger.mappings = 10**6
    assert double(1.0) == 2 and len(traces) == 2 and programs.ledger.mappings < 100


def test_students_tail_on_both_sides_of_its_expansion(x64):
    t, dof = np.geomspace(1e-3, 30, 20), np.array([1, 2, 30, 8000, 9000, 1e6, 1e12])[:, None]
    np.testing.assert_allclose(jax.jit(two_sided_p)(t + 0 * dof, dof), 2 * scipy.stats.t.sf(t, dof), rtol=1e-7)
