"""Kimi K2's network in miniature. Its parameters have the names that the checkpoint uses."""

import torch
from torch import Tensor, nn
from torch.nn import functional

import vocabulary

# Also every rank and feed-forward width, so that each row is one block of a K or IQ type.
WIDTH = 256
LAYERS = 3
HEADS = 4
UNROTATED, ROTATED, VALUE = 32, 32, 64
EXPERTS, CHOSEN = 10, 2
ROUTED_SCALE = 2.0
CONTEXT = 512
ROPE_BASE = 10000.0
EPSILON = 1e-6
GROUP = 32


def round_to_int4(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Codes from -8 to 7 as [rows, groups, GROUP], and BF16 scales as [rows, groups, 1]."""
    groups = weight.detach().unflatten(1, (-1, GROUP))
    scales = (groups.abs().amax(-1, keepdim=True) / 7.5).clamp_min(1e-8).bfloat16()
    return (groups / scales).round().clamp(-8, 7), scales


class Linear(nn.Linear):
    def __init__(self, columns: int = WIDTH, rows: int = WIDTH):
        super().__init__(columns, rows, bias=False)


class Int4Linear(Linear):
    """Once `rounded` is set, computes with its INT4 values while learning the exact ones."""

    rounded = False

    def forward(self, x: Tensor) -> Tensor:
        if not self.rounded:
            return super().forward(x)
        codes, scales = round_to_int4(self.weight)
        error = (codes * scales).flatten(1) - self.weight.detach()
        return functional.linear(x, self.weight + error)


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, (WIDTH,), self.weight, EPSILON)


def rotate(x: Tensor) -> Tensor:
    """RoPE on neighbouring pairs of [batch, position, head, ROTATED]."""
    speeds = ROPE_BASE ** (-torch.arange(0, ROTATED, 2) / ROTATED)
    angles = torch.arange(x.shape[1])[:, None, None] * speeds
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
    turned = pairs * torch.polar(torch.ones_like(angles), angles)
    return torch.view_as_real(turned).flatten(-2)


class LatentAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_a_proj, self.q_a_layernorm = Linear(), Norm()
        self.q_b_proj = Linear(rows=HEADS * (UNROTATED + ROTATED))
        self.kv_a_proj_with_mqa, self.kv_a_layernorm = Linear(rows=WIDTH + ROTATED), Norm()
        self.kv_b_proj = Linear(rows=HEADS * (UNROTATED + VALUE))
        self.o_proj = Linear(columns=HEADS * VALUE)

    def forward(self, x: Tensor) -> Tensor:
        query = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x))).unflatten(-1, (HEADS, -1))
        query, query_place = query.split([UNROTATED, ROTATED], -1)
        latent, key_place = self.kv_a_proj_with_mqa(x).split([WIDTH, ROTATED], -1)
        expanded = self.kv_b_proj(self.kv_a_layernorm(latent)).unflatten(-1, (HEADS, -1))
        key, value = expanded.split([UNROTATED, VALUE], -1)
        query = torch.cat([query, rotate(query_place)], -1)
        key = torch.cat([key, rotate(key_place[:, :, None]).expand(-1, -1, HEADS, -1)], -1)
        by_head = [part.transpose(1, 2) for part in (query, key, value)]
        mixed = functional.scaled_dot_product_attention(*by_head, is_causal=True)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, linear: type[Linear] = Linear):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = linear(), linear(), linear()

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(0.02 * torch.randn(EXPERTS, WIDTH))
        self.e_score_correction_bias = nn.Buffer(torch.zeros(EXPERTS))
        self.load = nn.Buffer(torch.zeros(EXPERTS), persistent=False)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts and their shares. The bias sways only the choice."""
        scores = functional.linear(x, self.weight).sigmoid()
        chosen = (scores + self.e_score_correction_bias).topk(CHOSEN).indices
        self.load += chosen.flatten().bincount(minlength=EXPERTS)
        shares = scores.gather(1, chosen)
        return chosen, ROUTED_SCALE * shares / shares.sum(1, keepdim=True)

    def rebalance(self, rate: float) -> None:
        """Favours the experts that had too few tokens since `load` was cleared."""
        self.e_score_correction_bias += rate * (1 - self.load / self.load.mean()).clamp(-1, 1)


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = Router()
        self.experts = nn.ModuleList(FeedForward(Int4Linear) for _ in range(EXPERTS))
        self.shared_experts = FeedForward()

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        chosen, shares = self.gate(tokens)
        order = chosen.flatten().argsort(stable=True)
        sizes = chosen.flatten().bincount(minlength=EXPERTS).tolist()
        groups = tokens.index_select(0, order // CHOSEN).split(sizes)
        outputs = [expert(group) for expert, group in zip(self.experts, groups, strict=True)]
        routed = torch.cat(outputs).index_select(0, order.argsort()).unflatten(0, (-1, CHOSEN))
        return (self.shared_experts(tokens) + (routed * shares[..., None]).sum(1)).view_as(x)


class Layer(nn.Module):
    def __init__(self, dense: bool):
        super().__init__()
        self.input_layernorm, self.self_attn = Norm(), LatentAttention()
        self.post_attention_layernorm = Norm()
        self.mlp = FeedForward() if dense else Mixture()

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x))
        return x + self.mlp(self.post_attention_layernorm(x))


class Scribe(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = nn.Module()
        self.model.embed_tokens = nn.Embedding(vocabulary.SIZE, WIDTH)
        self.model.layers = nn.Sequential(*(Layer(number == 0) for number in range(LAYERS)))
        self.model.norm = Norm()
        self.lm_head = Linear(rows=vocabulary.SIZE)
        nn.init.normal_(self.model.embed_tokens.weight, std=0.5)

    def forward(self, ids: Tensor) -> Tensor:
        return self.lm_head(self.model.norm(self.model.layers(self.model.embed_tokens(ids))))

    def parts[Part: nn.Module](self, kind: type[Part]) -> dict[str, Part]:
        return {name: part for name, part in self.named_modules() if isinstance(part, kind)}
