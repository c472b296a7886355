import copy
import ctypes
import pickle
import re
import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from conftest import SIMULATED
from PIL import Image

from drmime import DrmimeError
from drmime.backends.openmp import OpenMpBackend

torch = pytest.importorskip("torch")

from plain_cpab import PlainCPAB, TunedCPAB  # noqa: E402

from drmime.layer import CPABTransformer  # noqa: E402

ROOT = Path(__file__).parents[1]
on_gpu = [pytest.mark.cuda, pytest.mark.skipif(SIMULATED or not torch.cuda.is_available(), reason="needs a GPU")]
SPACES = [{}, {"boundary": "zero"}, {"boundary": "extended"}, {"boundary": "zero", "volume_preserving": True}]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=on_gpu)])
def device(request):
    torch.manual_seed(0)
    return request.param


def compute_result_and_gradients(function, weights, *inputs, **tensor_options):
    inputs = [tensor.detach().to(**tensor_options).requires_grad_() for tensor in inputs]
    result = function(*inputs)
    return [
        actual.cpu().double() for actual in (result, *torch.autograd.grad(result, inputs, weights.to(**tensor_options)))
    ]


def assert_agree(function, plain, device, weights, *inputs):
    expected = compute_result_and_gradients(plain, weights, *inputs, dtype=torch.float64)
    for dtype in (torch.float32, torch.float64) if device == "cpu" else (torch.float32,):
        actual = compute_result_and_gradients(function, weights, *inputs, dtype=dtype, device=device)
        for actual_value, expected_value in zip(actual, expected, strict=True):
            # In float32 a point can fall on the other side of a pixel's or a triangle's edge, where gradients jump.
            assert (actual_value - expected_value).norm() < (
                1e-8 if dtype == torch.float64 else 1e-2
            ) * expected_value.norm()
            assert (actual_value - expected_value).abs().median() <= 1e-4 * expected_value.abs().max()


@pytest.mark.parametrize("padding", ["zeros", "border"])
@pytest.mark.parametrize("options", SPACES, ids=str)
def test_warp_and_gradients_agree_with_plain_pytorch(device, options, padding):
    layer = CPABTransformer(4, 3, (19, 29), padding=padding, **options)
    plain = PlainCPAB(layer.space, dtype=torch.float64)
    inputs = torch.randn(3, 2, 19, 29), torch.rand(3, 2, 11, 14), torch.randn(3, layer.dim)
    assert_agree(layer, lambda images, theta: plain.warp(images, theta, (19, 29), padding), device, *inputs)


@pytest.mark.parametrize("peer", [PlainCPAB, TunedCPAB])
@pytest.mark.parametrize("options", SPACES, ids=str)
def test_points_and_gradients_agree_with_plain_pytorch(device, options, peer):
    layer = CPABTransformer(3, 5, **options)
    inputs = torch.randn(2, 700, 2), 1.4 * torch.rand(700, 2) - 0.2, torch.randn(2, layer.dim)
    assert_agree(layer.transform, peer(layer.space, dtype=torch.float64).transform, device, *inputs)


def test_numpy_gives_the_same_warp_and_gradients(device):
    layer = CPABTransformer(2, 2, boundary="extended")
    images, theta, weights = torch.rand(2, 3, 8, 9), torch.randn(2, layer.dim), torch.randn(2, 3, 8, 9)
    actual = compute_result_and_gradients(layer, weights, images, theta, device=device)
    expected = layer.space.warp(images, theta), *layer.space.warp_gradient(images, theta, weights)
    for actual_value, expected_value in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_value.detach(), expected_value, atol=1e-4)


@pytest.mark.parametrize("padding", ["zeros", "border"])
@pytest.mark.parametrize("options", SPACES, ids=str)
def test_3d_warp_and_gradients_agree_with_grid_sample_and_numpy(device, options, padding):
    size = 5, 6, 7
    layer = CPABTransformer(3, 2, size, slices=3, padding=padding, **options)
    centres = torch.tensor(layer.space.make_pixel_centres(*size) / layer.space.cells)

    def sample_grid(images, theta):
        grid = 2 * layer.transform(centres, theta).view(-1, *size, 3) - 1
        return torch.nn.functional.grid_sample(images, grid, padding_mode=padding, align_corners=False)

    weights, images, theta = torch.randn(2, 2, *size), torch.rand(2, 2, 4, 9, 8), torch.randn(2, layer.dim)
    assert_agree(layer, sample_grid, device, weights, images, theta)
    actual = compute_result_and_gradients(layer, weights, images, theta, device=device)[1:]
    expected = layer.space.warp_gradient(images, theta, weights, padding=padding)
    for actual_value, expected_value in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_value, expected_value, atol=1e-3)


def test_zero_is_the_identity_and_training_can_start_there(device):
    layer = CPABTransformer(2, 2)
    images = torch.nn.functional.interpolate(torch.rand(1, 3, 6, 6), size=32, mode="bicubic").to(device)
    theta = torch.zeros(1, layer.dim, device=device, requires_grad=True)
    torch.testing.assert_close(layer(images, theta), images)
    target, optimiser = layer(images, 0.2 * torch.randn_like(theta)), torch.optim.Adam([theta], 0.03)
    for _ in range(100):
        optimiser.zero_grad()
        (layer(images, theta) - target).square().mean().backward()
        optimiser.step()
    assert (layer(images, theta) - target).norm() < 0.05 * (images - target).norm()


def test_accepts_strided_half_precision_and_empty_tensors(device):
    layer = CPABTransformer(2, 2, boundary="extended")
    images, theta = torch.rand(2, 3, 8, 8, device=device), torch.randn(2, layer.dim, device=device).bfloat16()
    with torch.inference_mode():
        expected = layer(images, theta.float())
    strided = images.to(memory_format=torch.channels_last), theta.T.contiguous().T.requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        actual = pickle.loads(pickle.dumps(copy.deepcopy(layer).half()))(*strided)
    torch.testing.assert_close(actual, expected)
    layer(*strided).sum().backward()
    assert strided[1].grad.dtype == torch.bfloat16
    assert strided[1].grad.abs().min() > 0
    assert layer(images[:0], theta[:0]).shape == (0, 3, 8, 8)
    assert layer.transform(images[0, 0, :, :2], theta[0]).shape == (8, 2)
    assert not layer.state_dict()


@pytest.mark.parametrize(
    ("images", "theta", "message"),
    [
        (torch.zeros(1, 8, 8), torch.zeros(1, 10), r"`images` must have shape \(B, channels, rows, columns\)"),
        (torch.zeros(2, 1, 8, 8), torch.zeros(2, 6), r"`theta` must have shape \(2, 10\), not \(2, 6\)"),
        (torch.zeros(2, 1, 8, 8), torch.zeros(2, 10, device="meta"), "one device"),
    ],
)
def test_bad_tensors_are_named(images, theta, message):
    with pytest.raises(DrmimeError, match=message):
        CPABTransformer(1, 1)(images, theta)


@pytest.mark.parametrize("library", [ctypes.CDLL(torch._C.__file__), object()], ids=["OpenMP", "without it"])
def test_openmp_map_returns_every_result_and_propagates_errors(library):
    backend = OpenMpBackend(3, library)
    assert backend.map(lambda number: 2 * number, range(50)) == list(range(0, 100, 2))
    with pytest.raises(ZeroDivisionError):
        backend.map(lambda number: 1 / number, range(-20, 20))


def test_documented_examples_run():
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/cpab.md").read_text(), re.DOTALL):
        exec(code, names)
    assert names["warped"].shape == (8, 3, 24, 24)
    assert names["locate"].weight.grad.any()


def test_classifier_example_reports_every_model_and_draws_its_warps(tmp_path, capsys):
    pytest.importorskip("sklearn")
    example = runpy.run_path(str(ROOT / "examples/classifier.py"))
    example["distort_digits"].__globals__["DISTORTIONS_PER_DIGIT"] = 1
    example["main"](["--seeds", "1", "--iterations", "3", "--picture", str(tmp_path / "warps.png")])
    assert re.findall(r"^\| (.+) \| \d+ \|", capsys.readouterr().out, re.MULTILINE) == list(example["WARPS"])
    assert np.ptp(Image.open(tmp_path / "warps.png")) == 255


class TestTransforms:
    """The layer under PyTorch's program transforms, against eager autograd."""

    @pytest.fixture(params=[None, 2], ids=["2-D", "3-D"])
    def layer(self, request):
        return CPABTransformer(3, 2, slices=request.param, boundary="extended", steps=10)

    @pytest.fixture
    def inputs(self, layer, device):
        """Images, points and `theta`. No count is a multiple of the vector length."""
        dimension = len(layer.space.cells)
        tensors = torch.rand(3, 2, *(4, 5, 7)[-dimension:]), torch.rand(9, dimension), torch.randn(3, layer.dim)
        return tuple(tensor.to(device) for tensor in tensors)

    class Loss(torch.nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.layer = layer

        def forward(self, images, points, theta):
            return self.layer(images, theta).square().sum() + self.layer.transform(points, theta).square().sum()

    def compute_gradients(self, loss, inputs):
        inputs = [tensor.detach().requires_grad_() for tensor in inputs]
        return torch.autograd.grad(loss(*inputs), inputs)

    def assert_close(self, actual, expected):
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)

    def test_operators_pass_opcheck(self, layer, inputs):
        images, points, theta = inputs
        points, options = points.expand(3, -1, -1), (list(layer.space.cells), "extended", False, 10)
        operators, size = torch.ops.drmime, list(images.shape[2:])
        warped, moved = operators.warp_images(images, theta, size, *options, "zeros")
        # The tests of the forward operators trace the backward operators too.
        fake_tests = {"test_utils": ("test_schema", "test_faketensor")}
        for needs_image_gradient in (False, True):
            arguments = warped, images, theta, moved, needs_image_gradient, *options, "zeros"
            torch.library.opcheck(operators.warp_images_backward, arguments, **fake_tests)
        torch.library.opcheck(operators.transform_points_backward, (points, points, theta, *options), **fake_tests)
        images, points, theta = (tensor.clone().requires_grad_() for tensor in (images, points, theta))
        tolerances = {"atol": 1e-4, "rtol": 1e-4}
        torch.library.opcheck(operators.warp_images, (images, theta, size, *options, "zeros"), **tolerances)
        torch.library.opcheck(operators.transform_points, (points, theta, *options), **tolerances)

    def test_one_compiled_graph_serves_every_shape(self, layer, inputs):
        torch.compiler.reset()
        loss, (images, points, theta) = self.Loss(layer), inputs
        compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
        # Equal sizes would share a symbol.
        first = images.repeat_interleave(2, 0), points, theta.repeat_interleave(2, 0)
        self.assert_close(self.compute_gradients(compiled, first), self.compute_gradients(loss, first))
        second = images[..., 1:].contiguous(), points[1:].clone(), theta
        with torch.compiler.set_stance("fail_on_recompile"):
            self.assert_close(self.compute_gradients(compiled, second), self.compute_gradients(loss, second))

    def test_an_exported_program_is_saved_loaded_and_differentiated(self, layer, inputs, tmp_path):
        loss, batch = self.Loss(layer), torch.export.Dim("batch")
        program = torch.export.export(loss, inputs, dynamic_shapes=({0: batch}, None, {0: batch}))
        assert not program.constants
        torch.export.save(program, tmp_path / "loss.pt2")
        loaded = torch.export.load(tmp_path / "loss.pt2").module()
        inputs = inputs[0][:2], inputs[1], inputs[2][:2]
        self.assert_close(self.compute_gradients(loaded, inputs), self.compute_gradients(loss, inputs))

    @pytest.mark.parametrize("in_dims", [(0, 0, 0), (None, None, 1), (2, 1, None)], ids=str)
    def test_vmap_and_grad_nest_in_either_order(self, layer, inputs, in_dims):
        loss, argnums = self.Loss(layer), (0, 1, 2)
        samples = [
            [tensor if axis is None else factor * tensor for tensor, axis in zip(inputs, in_dims, strict=True)]
            for factor in (1, 0.7)
        ]
        expected = [
            torch.stack(parts) for parts in zip(*(self.compute_gradients(loss, s) for s in samples), strict=True)
        ]
        stacked = [
            parts[0] if axis is None else torch.stack(parts, axis)
            for *parts, axis in zip(*samples, in_dims, strict=True)
        ]
        self.assert_close(torch.vmap(torch.func.grad(loss, argnums), in_dims)(*stacked), expected)
        self.assert_close(
            torch.func.grad(lambda *arguments: torch.vmap(loss, in_dims)(*arguments).sum(), argnums)(*stacked),
            [
                part.sum(0) if axis is None else part.movedim(0, axis)
                for part, axis in zip(expected, in_dims, strict=True)
            ],
        )

    def test_nested_vmap_gives_every_image_under_every_theta(self, layer, inputs):
        images, _, theta = inputs
        warp = torch.vmap(torch.vmap(layer, (None, 0)), (0, None))
        expected = torch.stack([layer(image.expand_as(images), theta) for image in images])
        self.assert_close(warp(images[:, None], theta[:, None])[:, :, 0], expected)

    def test_per_sample_gradients_compile(self, layer, inputs):
        torch.compiler.reset()
        loss, (images, points, theta) = self.Loss(layer), inputs
        gradients = torch.vmap(torch.func.grad(loss, 2), (0, None, 0))
        actual = torch.compile(gradients, fullgraph=True, backend="aot_eager")(images[:, None], points, theta[:, None])
        self.assert_close(actual[:, 0], self.compute_gradients(loss, inputs)[2])

    def test_jacrev_at_zero_is_the_basis(self, layer, inputs):
        _, points, theta = inputs
        actual = torch.func.jacrev(layer.transform, 1)(points, torch.zeros_like(theta[0]))
        expected = layer.space.velocity(points.cpu(), np.eye(layer.dim, dtype=np.float32))
        np.testing.assert_allclose(actual.movedim(-1, 0).cpu(), expected, atol=1e-5)

    def test_a_second_derivative_is_an_error(self, layer, inputs):
        images, points, theta = inputs
        for function in (partial(layer, images), partial(layer.transform, points)):
            gradient = torch.func.grad(lambda theta, function=function: function(theta).sum())
            with pytest.raises(NotImplementedError, match="no second derivatives"):
                torch.func.jacrev(gradient)(theta)

    def test_operators_check_their_arguments(self, layer, inputs):
        images, points, theta = inputs
        options = list(layer.space.cells), "extended", False, 10
        with pytest.raises(DrmimeError, match="`theta` must have shape"):
            torch.ops.drmime.transform_points(points[None], theta, *options)
        with pytest.raises(DrmimeError, match="`moved` must have shape"):
            torch.ops.drmime.warp_images_backward(images, images, theta, points, True, *options, "zeros")


class TestOnAGpu:
    pytestmark = on_gpu

    def test_kernels_wait_for_earlier_work_in_the_current_stream(self):
        layer = CPABTransformer(4, 4)
        images, theta = torch.rand(4, 3, 64, 64, device="cuda"), torch.randn(4, layer.dim, device="cuda")
        expected, large_matrix, delayed_theta = (
            layer(images, theta),
            torch.rand(8192, 8192, device="cuda"),
            torch.zeros_like(theta),
        )
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            large_matrix @ large_matrix
            actual = layer(images, delayed_theta.add_(theta))
        torch.cuda.synchronize()
        torch.testing.assert_close(actual, expected)

    def test_nothing_passes_through_the_host(self):
        """A graph's capture fails on any copy to the host or wait for it, and its replay runs no Python."""
        layer = CPABTransformer(4, 4)
        images = torch.rand(4, 3, 32, 32, device="cuda", requires_grad=True)
        theta = torch.zeros(4, layer.dim, device="cuda", requires_grad=True)

        def gradients():
            return torch.autograd.grad(layer(images, theta).square().sum(), (images, theta))

        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            gradients()
        with torch.cuda.graph(graph, stream=stream):
            actual = gradients()
        theta.detach().normal_()
        graph.replay()
        torch.testing.assert_close(actual, gradients(), atol=1e-2, rtol=1e-3)

    def test_float64_is_refused(self):
        with pytest.raises(DrmimeError, match="float32"):
            CPABTransformer(1, 1)(torch.zeros(1, 1, 4, 4).double().cuda(), torch.zeros(1, 10).cuda())
