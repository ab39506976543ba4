"""Programs in libraries that others wrote, each with a test in its own terms. None of them knows of us.

Each takes a `Setup` and returns the function to be timed. Its result is compared with float64's.
"""

import os
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch

os.environ.setdefault("SCIPY_ARRAY_API", "1")  # scikit-learn takes tensors only with this

Work: TypeAlias = Callable[[], Any]


class Setup(NamedTuple):
    device: str
    dtype: Any
    is_small: bool = False  # for the tests on the host

    def size(self, large: int, small: int) -> int:
        return small if self.is_small else large

    def normal(self, *shape: int) -> Any:
        return torch.randn(shape, device=self.device).to(self.dtype)

    def uniform(self, *shape: int) -> Any:
        return torch.rand(shape, device=self.device).to(self.dtype)


class Workload(NamedTuple):
    name: str
    library: str
    build: Callable[[Setup], Work]
    error: Callable[[Any, Any], float]  # of a result, against float64's
    limit: float

    def prepared(self, setup: Setup) -> Work:
        torch.manual_seed(0)
        return self.build(setup)


def in_norm(found: Any, exact: Any) -> float:
    return float(torch.linalg.vector_norm(found - exact) / torch.linalg.vector_norm(exact))


def worst_value(found: Any, exact: Any) -> float:
    return float((found / exact - 1).abs().max())


def share_that_differs(found: Any, exact: Any) -> float:
    return float((found != exact).double().mean())


def pca(setup: Setup) -> Work:
    import sklearn
    from sklearn.decomposition import PCA

    features = setup.size(1024, 128)
    x = 30 + setup.normal(setup.size(400_000, 2000), features) * torch.linspace(1, 10, features, device=setup.device)

    def work() -> Any:
        with sklearn.config_context(array_api_dispatch=True):
            return PCA(32, svd_solver="covariance_eigh").fit(x).explained_variance_

    return work


def ridge(setup: Setup) -> Work:
    import sklearn
    from sklearn.linear_model import Ridge

    x = setup.normal(setup.size(100_000, 1000), setup.size(512, 128))
    y = x[:, :64].cumsum(1) + setup.normal(len(x), 64)

    def work() -> Any:
        with sklearn.config_context(array_api_dispatch=True):
            return Ridge(solver="svd").fit(x, y).predict(x)

    return work


def cosine_search(setup: Setup) -> Work:
    import sklearn
    from sklearn.metrics.pairwise import cosine_similarity

    queries, points = (3 + setup.normal(setup.size(count, 256), setup.size(768, 128)) for count in (8192, 50_000))

    def work() -> Any:
        with sklearn.config_context(array_api_dispatch=True):
            return cosine_similarity(queries, points).argmax(1)

    return work


def _gaussian_process(setup: Setup, count: int, steps: int) -> Work:
    import gpytorch

    x, queries = setup.uniform(count, 8), setup.uniform(count // 2, 8)
    y = torch.sin(3 * x).sum(1) + setup.normal(count) / 10

    class Model(gpytorch.models.ExactGP):
        kernel: Any

        def forward(self, x: Any) -> Any:
            return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))

    def work() -> Any:
        model = Model(x, y, gpytorch.likelihoods.GaussianLikelihood())
        model.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())
        optimizer = torch.optim.Adam(model.to(x).parameters(), lr=0.1)
        with gpytorch.settings.max_cholesky_size(count):
            for _ in range(steps):
                optimizer.zero_grad()
                (-gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)(model(x), y)).backward()
                optimizer.step()
            with torch.no_grad():
                prediction = model.eval()(queries)
                return torch.stack([prediction.mean, prediction.variance])

    return work


def exact_gp(setup: Setup) -> Work:
    return _gaussian_process(setup, setup.size(8192, 256), steps=1)


def small_gp_in_float64(setup: Setup) -> Work:
    return _gaussian_process(setup._replace(dtype=torch.float64), setup.size(500, 128), steps=setup.size(20, 2))


def large_gp(setup: Setup) -> Work:
    return _gaussian_process(setup, setup.size(20_000, 256), steps=0)


def variational_gp(setup: Setup) -> Work:
    import gpytorch
    from gpytorch import variational

    x, count = setup.uniform(setup.size(32768, 256), 16), setup.size(1024, 128)
    y = torch.sin(3 * x).sum(1)

    class Model(gpytorch.models.ApproximateGP):
        def __init__(self) -> None:
            posterior = variational.CholeskyVariationalDistribution(count, mean_init_std=0)
            super().__init__(variational.VariationalStrategy(self, x[:count].clone(), posterior))
            self.kernel, self.likelihood = gpytorch.kernels.RBFKernel(), gpytorch.likelihoods.GaussianLikelihood()

        def forward(self, x: Any) -> Any:
            return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))

    model = Model().to(x)

    def work() -> Any:
        with gpytorch.settings.variational_cholesky_jitter(1e-4, 1e-4):
            loss = gpytorch.mlls.VariationalELBO(model.likelihood, model, len(x))(model(x), y)
        return torch.autograd.grad(
            loss, model.variational_strategy.get_parameter("_variational_distribution.variational_mean")
        )[0]

    return work


def _vision(name: str, trains: bool = False, **small: Any) -> Callable[[Setup], Work]:
    def build(setup: Setup) -> Work:
        import timm

        model = timm.create_model(name, **small if setup.is_small else {}).to(setup.device, setup.dtype).eval()
        images, parameters = setup.normal(setup.size(64, 1), 3, 224, 224), list(model.parameters())

        def work() -> Any:
            with torch.set_grad_enabled(trains):
                features = model.forward_features(images)
                return torch.autograd.grad(features.sin().mean(), parameters[:-2])[0] if trains else features

        return work

    return build


def bert(setup: Setup) -> Work:
    import transformers

    config = transformers.BertConfig(num_hidden_layers=setup.size(12, 1), vocab_size=1000)
    model = transformers.BertModel(config).to(setup.device, setup.dtype).eval()
    ids = torch.randint(1000, (setup.size(32, 1), setup.size(512, 128)), device=setup.device)
    return torch.no_grad()(lambda: model(ids).last_hidden_state)


def speech_encoder(setup: Setup) -> Work:
    from transformers.models.whisper.modeling_whisper import WhisperConfig, WhisperEncoder

    positions, width = setup.size(1500, 128), setup.size(768, 128)
    sizes = {"d_model": width, "encoder_attention_heads": width // 64, "encoder_ffn_dim": 4 * width}
    config = WhisperConfig(**sizes, encoder_layers=setup.size(12, 1), max_source_positions=positions)
    model, clips = (
        WhisperEncoder(config).to(setup.device, setup.dtype).eval(),
        setup.normal(setup.size(8, 1), 80, 2 * positions),
    )
    return torch.no_grad()(lambda: model(clips).last_hidden_state)


def gpt_step(setup: Setup) -> Work:
    import transformers

    sizes = {
        "n_layer": setup.size(6, 1),
        "n_embd": setup.size(512, 128),
        "n_head": setup.size(8, 2),
        "n_positions": 2048,
    }
    config = transformers.GPT2Config(**sizes, vocab_size=1024, bos_token_id=0, eos_token_id=0, use_cache=False)
    model = transformers.GPT2LMHeadModel(config).to(setup.device, setup.dtype).eval()  # so without dropout
    ids = torch.randint(1024, (setup.size(4, 1), setup.size(2048, 128)), device=setup.device)

    def work() -> Any:
        loss = torch.nn.functional.cross_entropy(model(ids).logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
        return torch.cat([x.flatten() for x in torch.autograd.grad(loss, list(model.parameters()))])

    return work


def equivariant_layers(setup: Setup) -> Work:
    from e3nn import nn, o3

    irreps = o3.Irreps([(setup.size(512, 128), (degree, 1)) for degree in range(3)])
    radial = nn.FullyConnectedNet([16, *[setup.size(1024, 128)] * 2, irreps.num_irreps], torch.nn.functional.silu)
    layers = torch.nn.ModuleList(
        [o3.Linear(irreps, irreps), o3.ElementwiseTensorProduct(irreps, f"{irreps.num_irreps}x0e"), radial]
    )
    linear, weighting, radial = layers.to(setup.device, setup.dtype)
    features, lengths = (setup.normal(setup.size(50_000, 128), width) for width in (irreps.dim, 16))
    return torch.no_grad()(lambda: linear(weighting(features, radial(lengths))))


def neural_ode(setup: Setup) -> Work:
    from torchdiffeq import odeint

    width = setup.size(1024, 128)
    field = torch.nn.Sequential(torch.nn.Linear(width, 2 * width), torch.nn.Tanh(), torch.nn.Linear(2 * width, width))
    field, start = field.to(setup.device, setup.dtype), setup.normal(setup.size(4096, 128), width)
    times = torch.tensor([0.0, 5.0], device=setup.device)
    return torch.no_grad()(lambda: odeint(lambda t, y: 3 * field(y), start, times, rtol=1e-6, atol=1e-7)[-1])


def newton_schulz(setup: Setup) -> Work:
    start = setup.normal(setup.size(4096, 128), setup.size(8192, 256))
    start /= 1.8 * start.shape[1] ** 0.5

    def work() -> Any:
        x = start
        for _ in range(10):
            x = 1.5 * x - 0.5 * (x @ x.T) @ x
        return x

    return work


def nearest_centres(setup: Setup) -> Work:
    count, values = setup.size(200_000, 1000), setup.size(768, 192)
    patches = (200 * setup.uniform(count, 1) + 55 * setup.uniform(count, values)).round()
    centres = patches[: setup.size(2048, 128)] + setup.uniform(1, values)
    return lambda: torch.cdist(patches, centres).argmin(1)


def low_rank(setup: Setup) -> Work:
    rank, count = setup.size(512, 64), setup.size(50_000, 1100)
    x = setup.normal(count, setup.size(4096, 256))
    x *= torch.arange(1, x.shape[1] + 1, device=setup.device) ** -1.0
    return lambda: torch.svd_lowrank(x, rank, niter=3)[1][: rank // 8]


def tensor_network(setup: Setup) -> Work:
    import opt_einsum

    bond = setup.size(1024, 64)
    shapes = (bond, 5, bond), (bond, 4, bond), (5, 4, 4, 5), (bond, 5, bond)
    left, state, operator, right = (torch.complex(setup.normal(*shape), setup.normal(*shape)) for shape in shapes)
    return lambda: opt_einsum.contract("awb,bsc,wstv,dvc->atd", left, state, operator, right)


def tensor_network_sweep(setup: Setup) -> Work:
    """A layer of two-site gates on a matrix product state, with a truncated SVD at each bond."""
    bond, sites = setup.size(512, 64), setup.size(7, 3)

    def normal(*shape: int) -> Any:
        return torch.complex(setup.normal(*shape), setup.normal(*shape))

    def orthonormal(rows: int, columns: int) -> Any:
        return torch.linalg.qr((x := normal(columns, rows)).to(torch.complex128)).Q.T.to(x.dtype)

    state = [orthonormal(bond, 2 * bond).reshape(bond, 2, bond) for _ in range(sites)]
    gate, start = orthonormal(4, 4).reshape(2, 2, 2, 2), torch.logspace(0, -3, bond, device=setup.device)

    def work() -> Any:
        centre, spectra = start[:, None, None] * state[0], []
        for right in state[1:]:
            pair = torch.einsum("stuv,auvb->astb", gate, torch.tensordot(centre, right, 1))
            _, values, vh = torch.linalg.svd(pair.reshape(2 * bond, 2 * bond), full_matrices=False)
            spectra.append(values[:bond] / torch.linalg.norm(values[:bond]))
            centre = (spectra[-1][:, None] * vh[:bond]).reshape(bond, 2, bond)
        return torch.stack(spectra)

    return work


def ensemble_kalman_filter(setup: Setup) -> Work:
    """Analysis steps with perturbed observations and a localized covariance."""
    cells, members, steps = setup.size(16384, 512), setup.size(1024, 128), 3
    start, noise = setup.normal(cells, members), setup.normal(steps, cells // 2, members)
    observed, places = setup.normal(steps, cells // 2, 1), torch.arange(cells, device=setup.device).to(setup.dtype)
    taper = torch.exp(-(((places[:, None] - places[::2]) / (cells / 16)) ** 2))
    identity = torch.eye(cells // 2).to(taper)

    def work() -> Any:
        ensemble = start
        for values, perturbations in zip(observed, noise, strict=True):
            ensemble = (ensemble + ensemble.roll(1, 0)) / 1.3
            anomalies = ensemble - ensemble.mean(1, keepdim=True)
            covariance = taper * (anomalies @ anomalies[::2].T) / (members - 1)
            innovations = values + perturbations - ensemble[::2]
            ensemble = ensemble + covariance @ (torch.linalg.inv(covariance[::2] + identity) @ innovations)
        return ensemble

    return work


def _on_cupy(program: Callable[[Any, Any, Any], Any], make: Callable[[Setup], Any]) -> Callable[[Setup], Work]:
    def build(setup: Setup) -> Work:
        import cupy
        import cupyx.scipy.linalg

        x = cupy.from_dlpack(make(setup))
        return lambda: torch.from_dlpack(program(cupy, cupyx.scipy, x))

    return build


def _spectrum(cupy: Any, scipy: Any, x: Any) -> Any:
    return cupy.linalg.eigh(cupy.cov(x, rowvar=False, dtype=x.dtype))[0]


def _correlated(setup: Setup) -> Any:
    mixing = (
        torch.linalg.qr(setup.normal(1024, 1024).double())[0]
        * torch.logspace(0, -1.5, 1024, device=setup.device)[:, None]
    )
    return (setup.normal(400_000, 1024).double() @ mixing).float().to(setup.dtype)


WORKLOADS = [
    Workload("PCA with a mean of 30: the worst explained variance", "sklearn", pca, worst_value, 3e-4),
    Workload("ridge regression: predictions", "sklearn", ridge, in_norm, 1e-4),
    Workload("cosine search: wrong neighbours", "sklearn", cosine_search, share_that_differs, 1e-2),
    Workload("exact GP, a step and a prediction", "gpytorch", exact_gp, in_norm, 1e-3),
    Workload("exact GP on 20,000 points, a prediction", "gpytorch", large_gp, in_norm, 1e-3),
    Workload("a small GP in float64", "gpytorch", small_gp_in_float64, in_norm, 1e-9),
    Workload("variational GP: a gradient", "gpytorch", variational_gp, in_norm, 1e-4),
    Workload("ViT-B: features", "timm", _vision("vit_base_patch16_224", depth=1), in_norm, 1e-3),
    Workload("ConvNeXt-B: features", "timm", _vision("convnext_base", depths=(1, 1, 1, 1)), in_norm, 2e-3),
    Workload("MLP-Mixer: a gradient", "timm", _vision("mixer_b16_224", trains=True, num_blocks=1), in_norm, 2e-3),
    Workload("BERT: hidden states", "transformers", bert, in_norm, 2e-5),
    Workload("an encoder like Whisper-small's, on 8 clips", "transformers", speech_encoder, in_norm, 5e-4),
    Workload("a step of a small GPT: gradients", "transformers", gpt_step, in_norm, 2e-5),
    Workload("equivariant layers", "e3nn", equivariant_layers, in_norm, 1e-5),
    Workload("an adaptive solver: the end state", "torchdiffeq", neural_ode, in_norm, 2e-5),
    Workload("Newton-Schulz orthogonalisation", "torch", newton_schulz, in_norm, 2e-5),
    Workload("`cdist` on patches: wrong centres", "torch", nearest_centres, share_that_differs, 5e-3),
    Workload("`svd_lowrank`: the worst leading value", "torch", low_rank, worst_value, 1e-3),
    Workload("a tensor network's sweep: the worst Schmidt value", "torch", tensor_network_sweep, worst_value, 1e-3),
    Workload("an ensemble Kalman filter: the analysis", "torch", ensemble_kalman_filter, in_norm, 2e-5),
    Workload("a contraction in complex64", "opt_einsum", tensor_network, in_norm, 1e-5),
    Workload("`cov` and `eigh`: the worst eigenvalue", "cupy", _on_cupy(_spectrum, _correlated), worst_value, 2e-3),
    Workload(
        "`expm`",
        "cupyx",
        _on_cupy(lambda cupy, scipy, x: scipy.linalg.expm(x), lambda setup: setup.normal(4096, 4096) / 64),
        in_norm,
        2e-5,
    ),
]
