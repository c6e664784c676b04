"""Tests with the pretrained X-CLIP, which is downloaded."""

import numpy as np

from ctxviolence import Options, embed
from ctxviolence.backbones.camera.layout import I3dOutput, XClipOutput, load_prompts
from ctxviolence.backbones.table import FALLBACK_BACKBONE
from ctxviolence.cameras.heads.region_ensemble import get_evidence


def test_stored_prompt_tokens_match_the_tokenizer(shared, monkeypatch):
    from transformers import AutoTokenizer

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 600)
    tokenizer = AutoTokenizer.from_pretrained(FALLBACK_BACKBONE.removeprefix("hf:"))
    tokens = tokenizer([prompt.text for prompt in load_prompts()])["input_ids"]
    assert list(map(tuple, tokens)) == [prompt.tokens for prompt in load_prompts()]


def test_prompt_scores_separate_kick_from_handshake(shared, real_weights):
    options = Options(preset="camera", weights=real_weights, device="cpu")
    embeddings = [
        embed(min((shared / "data/ut-interaction" / name).iterdir()), options=options)
        for name in ("kick", "handshake")
    ]
    kick, handshake = map(XClipOutput.unpack, embeddings)
    assert kick.prompt_scores[0] > 1 > handshake.prompt_scores[0]
    assert "a person kicking another person" in get_evidence(kick, 0).actions
    assert get_evidence(handshake, 0).actions[0] == "people shaking hands"
    i3d = I3dOutput.unpack(embeddings[0])
    assert 15 < i3d.fps <= 25 and np.isfinite(i3d.features).all()
