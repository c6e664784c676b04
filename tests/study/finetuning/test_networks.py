import numpy as np
import pytest
import torch
from torch.nn import functional

from ctxviolence.backbones.recurrent_networks import BidirectionalHead, ConvLSTM, LastStateHead
from ctxviolence.backbones.table import list_finetuning_backbones
from ctxviolence.study.finetuning.networks import FinetuneNetwork
from ctxviolence.study.finetuning.settings import FinetuneSettings
from ctxviolence.study.finetuning.training import use_mixed_precision


def make_small_settings(model, **overrides):
    return FinetuneSettings(
        model=model, frames=4, size=64 if model == "convlstm" else 32, **overrides
    )


def make_snippets(settings, snippet_count=4):
    torch.manual_seed(0)
    return torch.randint(
        0, 128, (snippet_count, settings.frames, settings.size, settings.size, 3)
    ).float()


@pytest.mark.parametrize("model", list_finetuning_backbones())
def test_gradient_step_lowers_loss_and_output_is_independent_of_freeze(model):
    settings = make_small_settings(model, init="random")
    labels = torch.tensor([0, 1, 0, 1])
    network = FinetuneNetwork(settings, None)
    inputs = make_snippets(settings)

    def compute_loss():
        torch.manual_seed(0)  # for identical dropout masks
        return functional.cross_entropy(network(inputs), labels)

    initial_loss = compute_loss()
    initial_loss.backward()
    assert next(network.network.parameters()).grad.abs().sum() > 0  # the first layer
    torch.nn.utils.clip_grad_norm_(network.parameters(), 1)
    torch.optim.SGD(network.parameters(), 1e-4).step()
    assert compute_loss() < initial_loss

    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        expected = network.eval()(inputs)
        for freeze in (1, 4, 5):
            patch.setattr(
                "ctxviolence.study.finetuning.networks.build_untrained_network",
                lambda _: network.network,
            )
            halves = []
            for frozen in (True, False):
                network.network.classifier = None  # each split deletes this attribute
                halves.append(
                    FinetuneNetwork(make_small_settings(model, freeze=freeze), None, frozen).eval()
                )
            halves[1].head = network.head
            pathways = halves[0](inputs)
            assert torch.equal(
                halves[1](*pathways if model == "slowfast" else [pathways]), expected
            )


@pytest.mark.parametrize("model", ["r3d", "r2plus1d", "swin3d", "slowfast", "i3d-rgb"])
def test_stages_reproduce_published_network(model):
    settings = FinetuneSettings(model=model, frames=8, size=32, freeze=5)
    stages = FinetuneNetwork(settings, None, frozen=True).eval()
    inputs = make_snippets(settings, 1)
    network = stages.network
    pixels = stages.normalise(inputs)
    with torch.no_grad():
        pathways = stages(inputs)
        pathways = pathways if model == "slowfast" else [pathways]
        pooled = torch.cat([pathway.mean(dim=(2, 3, 4)) for pathway in pathways], dim=1)
        if model == "slowfast":
            network.blocks[5].pool = torch.nn.ModuleList([torch.nn.AdaptiveAvgPool3d(1)] * 2)
            actual = network.blocks[6].proj(pooled)
            expected = network(pixels)
        elif model == "i3d-rgb":
            actual = network.logits["conv3d"](pooled[..., None, None, None]).flatten(1)
            expected = network.back(network.front(inputs.byte())).mean(dim=2)
        else:
            actual = getattr(network, "fc" if "r" in model else "head")(pooled)
            expected = network(pixels)
    assert torch.allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("kernel", [(3, 1, 1), (3, 3, 3), (5, 7, 7), (1, 1, 1)])
@pytest.mark.parametrize(("frames", "side"), [(1, 7), (2, 7), (3, 4), (4, 7), (8, 2), (8, 1)])
def test_mixed_precision_gradient_matches_float32_for_small_volumes(kernel, frames, side):
    torch.manual_seed(0)
    layer = torch.nn.Conv3d(48, 32, kernel, (1, 2, 2), [length // 2 for length in kernel])
    inputs = torch.randn(4, 48, frames, side, side)
    (expected,) = torch.autograd.grad(layer(inputs).square().sum(), layer.weight)
    with use_mixed_precision("cpu"):
        output = layer(inputs)
    (actual,) = torch.autograd.grad(output.float().square().sum(), layer.weight)
    assert (actual - expected).norm() < 0.02 * expected.norm()


def test_conv_lstm_matches_published_equations():
    torch.manual_seed(0)
    cell = ConvLSTM(3)
    features = torch.randn(2, 4, 3, 5, 5)
    weight = torch.cat([cell.from_input.weight, cell.from_state.weight], dim=1)
    hidden = memory = torch.zeros(2, 3, 5, 5)
    for step, actual in enumerate(cell(cell.input_gates(features)).unbind(1)):
        stacked = torch.cat([features[:, step], hidden], dim=1)
        i, f, o, g = functional.conv2d(stacked, weight, cell.from_input.bias, padding=1).chunk(4, 1)
        memory = f.sigmoid() * memory + i.sigmoid() * g.tanh()
        hidden = o.sigmoid() * memory.tanh()
        assert torch.allclose(actual, hidden, atol=1e-5)


def test_bidirectional_head_aligns_both_directions_in_time():
    head = BidirectionalHead(1).eval()
    features = torch.randn(2, 3, 512, 1, 1)
    join_inputs = []
    head.join.register_forward_pre_hook(
        lambda _, inputs: join_inputs.append(inputs[0].unflatten(0, (2, 3)))
    )
    head(features)
    # In the backward direction, the last frame is the first step.
    expected = head.lstm(head.lstm.input_gates(features[:, 2:]))[:, 0]
    assert torch.allclose(join_inputs[0][:, 2, 512:], expected, atol=1e-5)


def test_recurrent_heads_have_published_parameter_counts():
    def count_parameters(*modules):
        return sum(tensor.numel() for module in modules for tensor in module.parameters())

    def count_weights(*shapes):
        return sum(np.prod(shape) + shape[-1] for shape in shapes)

    mlp_shapes = [(1000, 256), (256, 10), (10, 2)]
    with torch.device("meta"):
        expected = count_weights((9, 512, 1024), (9 * 256, 1000), *mlp_shapes)
        assert count_parameters(LastStateHead(6)) == expected + 2000
        expected = count_weights(
            (9, 1024, 2048), (9, 1024, 512), (14 * 14 * 512, 1000), *mlp_shapes
        )
        assert count_parameters(BidirectionalHead(14)) == expected + 1024
        for model in ("convlstm", "biconvlstm"):
            network = FinetuneNetwork(FinetuneSettings(model=model), None)
            assert network(torch.zeros(2, 2, 224, 224, 3)).shape == (2, 2)
