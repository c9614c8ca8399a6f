"""One of two processes that fit rows which neither holds in full. Arguments: a port, and 0 or 1."""

import functools
import sys

import jax
import numpy as np
from jax._src.lib import _jax
from reference import assert_close, assert_fits, lstsq, problem

import jaxmlr

address, rank = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2])
# Left alone, the coordinator listens on every interface, and gloo on the address of the host's name.
_jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate")

x, y = problem(400, 4, 2, offset=3)
sharding = jax.NamedSharding(jax.make_mesh((4,), ("samples",)), jax.P("samples"))
own = slice(200 * rank, 200 * (rank + 1))
shared_x, shared_y = (jax.make_array_from_process_local_data(sharding, a[own]) for a in (x, y))

assert_fits(jaxmlr.fit(shared_x, shared_y, fit_intercept=True), x, y, fit_intercept=True)
assert_fits(jaxmlr.summarize_stream([(shared_x, shared_y)]).fit(), x, y)
with jax.set_mesh(sharding.mesh):
    gradient = jax.jit(jax.grad(lambda y, x: jaxmlr.fit(x, y).total_error))(shared_y, shared_x)
local = np.concatenate([shard.data for shard in gradient.addressable_shards])
assert_close(local, 2 * (y - x @ lstsq(x, y)[0].T)[own], 1e-4)
print("agrees with the reference")
jax.distributed.shutdown()
