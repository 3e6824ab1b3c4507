"""Random prediction heads for the Qwen3.5 checkpoints, and what transformers' layers make of them.

transformers does not run these heads. One is put together here from its decoder layer and norms.
"""

import numpy as np
import torch
from common import CHECKPOINTS
from peers import Transformers
from safetensors.torch import save_file

TOKENS = 40
FOLDER = CHECKPOINTS.parent / "heads"


class Head(torch.nn.Module):
    def __init__(self, trunk):
        super().__init__()
        config, width = trunk.config, trunk.config.hidden_size
        norm, layer = type(trunk.norm), type(trunk.layers[0])
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            norm(width, config.rms_norm_eps) for _ in range(3)
        )
        self.fc = torch.nn.Linear(2 * width, width, bias=False)
        self.layers = torch.nn.ModuleList(
            [layer(config, config.layer_types.index("full_attention"))]
        )
        for weight in self.parameters():
            spread = 0.3 if weight.ndim == 1 else weight.shape[-1] ** -0.5
            weight.data = (torch.randn(weight.shape) * spread).bfloat16().float()

    def forward(self, trunk, tokens, hidden):
        embeddings = self.pre_fc_norm_embedding(trunk.embed_tokens(tokens))
        x = self.fc(torch.cat([embeddings, self.pre_fc_norm_hidden(hidden)], -1))
        count = x.shape[1]
        rotation = trunk.rotary_emb(x, torch.arange(count).expand(3, 1, count))
        mask = torch.full((1, 1, count, count), -torch.inf).triu(1)
        return self.norm(self.layers[0](x, position_embeddings=rotation, attention_mask=mask))


@torch.inference_mode()
def make(name):
    torch.manual_seed(0)
    peer = Transformers(name)
    model, peer.margins = peer.model, np.inf
    trunk, head = model.model, Head(model.model).eval()
    tokens = torch.tensor(np.load(CHECKPOINTS / name / "expected.npz")["tokens"][None, :TOKENS])
    tokens = tokens.long()
    hidden = trunk(tokens, use_cache=False).last_hidden_state[:, :-1]
    following, logprobs, guesses = tokens[:, 1:], [], []
    for _ in range(3):  # Each guess goes back in, with the head's own hidden state.
        estimate = head(trunk, following, hidden)[:, -1:]
        logprobs.append(model.lm_head(estimate)[0, 0].log_softmax(-1).numpy())
        guesses.append(logprobs[-1].argmax())
        following = torch.cat([following, torch.tensor([guesses[-1:]])], 1)
        hidden = torch.cat([hidden, estimate], 1)
    tensors = {f"mtp.{key}": value.bfloat16() for key, value in head.state_dict().items()}
    save_file(tensors, FOLDER / f"{name}.safetensors")
    np.savez(FOLDER / f"{name}.npz", tokens=tokens[0], logprobs=logprobs, guesses=guesses)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name in ("qwen", "qwen-moe"):
        make(name)
