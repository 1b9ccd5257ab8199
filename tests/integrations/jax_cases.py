"""Run by `test_jax.py`, with four devices."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import mmreplay as mr
from mmreplay.integrations.jax import to_jax
from tests.helpers import assert_same, nested_items

MESH = Mesh(np.array(jax.devices()), ("data",))
DTYPES = ("?", "u1", "i1", "i2", "f2", "u4", "f4", "i8", "f8", "c8", "c16")


@pytest.fixture
def task(buffer):
    rng = np.random.default_rng(0)
    fields = {code: mr.Field((3,), code) for code in DTYPES}
    text = {"text": [str(number) for number in range(50)]} if hasattr(np, "strings") else {}  # NumPy 2
    task = buffer.task("a", fields={"obs": fields} | {name: mr.Field((), str) for name in text})
    obs = {code: (rng.random((50, 3)) * 100 * (rng.random((50, 3)) < 0.7)).astype(code) for code in DTYPES}
    obs["c8"] += 1j
    task.extend(obs=obs, **text)
    return task


def test_arrays_are_added_and_a_scan_is_stored_in_one_call(buffer):
    def step(obs, time):
        return obs + 1, {
            "obs": {"x": obs},
            "half": obs.astype(jnp.bfloat16),
            "terminals": jnp.arange(3) == time,
        }

    _, steps = jax.lax.scan(step, jnp.arange(6.0).reshape(3, 2), jnp.arange(4))
    task = buffer.task("a")
    ids = task.writer(3).extend(steps)
    assert task.episodes()["lengths"].tolist() == [1, 2, 3]
    assert task.add(jax.tree.map(lambda array: array[0, 0], steps)) == 12
    task.prioritize()
    task.update_priorities(jnp.asarray(ids), jnp.full((4, 3), 2.0))
    batch = task.read(jnp.asarray(ids))
    assert_same(batch["obs"]["x"], np.asarray(steps["obs"]["x"]))
    assert_same(batch["half"], batch["obs"]["x"])
    assert task.priorities(ids).round(3).tolist() == [[2] * 3] * 4
    with pytest.raises(mr.errors.Error, match="key"):
        buffer.task("b").add(key=jax.random.key(0))


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("spec", [None, "device", (), ("data",), (None, "data"), ("data", None, None)])
def test_a_batch_arrives_in_one_transfer(task, spec, x64):
    place = (
        jax.devices()[2]
        if spec == "device"
        else None
        if spec is None
        else NamedSharding(MESH, PartitionSpec(*spec))
    )
    batch = task.sample((4, 8), view=mr.History(2))
    jax.config.update("jax_enable_x64", x64)
    try:
        with (
            mock.patch.object(jax, "device_put", wraps=jax.device_put) as put,
            jax.transfer_guard("disallow"),
        ):
            found = dict(nested_items(to_jax(batch, place)))
        assert put.call_count == 1 and isinstance(put.call_args[0][0], np.ndarray)
        for key, wanted in nested_items(batch):
            if key.endswith("text"):
                assert found[key] is wanted
                continue
            assert_same(np.asarray(found[key]), np.asarray(jnp.asarray(wanted)), key)
            if spec == "device":
                assert found[key].devices() == {place}
            elif spec is not None:
                expected = NamedSharding(MESH, PartitionSpec(*spec[:2]))
                assert found[key].sharding.is_equivalent_to(expected, wanted.ndim)
    finally:
        jax.config.update("jax_enable_x64", False)


def test_what_would_change_is_refused(task):
    with pytest.raises(ValueError, match=r"ids.*jax_enable_x64"):
        to_jax({"ids": np.array([1 << 40])})
    with pytest.raises(ValueError, match="does not share"):
        to_jax(task.sample(8), NamedSharding(MESH, PartitionSpec(None, "data")))
    assert to_jax(task.sample(0))["obs"]["f4"].shape == (0, 3)
