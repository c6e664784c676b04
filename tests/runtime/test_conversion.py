import os

import numpy as np

from ctxviolence.runtime import InputSpec, NetworkSpec, Runtime, cache, cpu


def test_truncated_cached_model_is_converted_again(tmp_path, monkeypatch):
    monkeypatch.setenv("CTXVIOLENCE_CACHE", str(tmp_path))
    spec = NetworkSpec("torch.nn:PReLU", (64,), "", (InputSpec((1, 64), "float32"),))
    values = np.arange(-32, 32, dtype=np.float32)[None]

    def run_network():
        cpu._network_cache.clear()
        cache._loaded_models.clear()
        return Runtime(float32=True).load_network(spec)(values)[0]

    assert np.array_equal(run_network(), expected := np.maximum(values, values / 4))
    (model_path,) = tmp_path.glob("networks/*/model.bin")
    data = model_path.read_bytes()
    os.truncate(model_path, len(data) // 2)
    assert np.array_equal(run_network(), expected) and model_path.read_bytes() == data
