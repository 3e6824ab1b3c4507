"""Run a checkpoint under transformers or mlx-lm, noting how close its routers come to a tie."""

import mlx.core as mx
import numpy as np
import torch
import transformers
from common import CHECKPOINTS
from mlx_lm.utils import load_model

torch.set_num_threads(1)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


class Peer:
    def run(self, tokens):
        """Next-token log-probabilities, and the smallest router margin, at every position."""
        self.margins = np.full(len(tokens), np.inf)
        logits = torch.tensor(self.logits([int(token) for token in tokens]), dtype=torch.float64)
        return logits.log_softmax(-1).float().numpy(), self.margins

    def note_routing(self, logits, bias, chosen):
        """Kimi ranks its experts by sigmoid plus bias, Qwen by their logits."""
        scores = np.sort(logits if bias is None else 1 / (1 + np.exp(-logits)) + bias)
        self.margins = np.minimum(self.margins, scores[:, -chosen] - scores[:, -chosen - 1])


class Transformers(Peer):
    def __init__(self, name, dtype=torch.float32):
        self.model, report = transformers.AutoModelForCausalLM.from_pretrained(
            CHECKPOINTS / name, dtype=dtype, output_loading_info=True
        )
        unused = [k for k in report["unexpected_keys"] if "visual" not in k and "mtp" not in k]
        assert not (report["missing_keys"] or report["mismatched_keys"] or unused), report
        self.vocabulary = self.model.lm_head.out_features
        for module in self.model.modules():
            if type(module).__name__.endswith("Router"):
                module.register_forward_hook(self.watch)

    def watch(self, router, _inputs, outputs):
        bias = getattr(router, "e_score_correction_bias", None)
        bias = None if bias is None else bias.float().numpy()
        self.note_routing(outputs[0].float().numpy(), bias, router.top_k)

    @torch.inference_mode()
    def logits(self, tokens):
        return self.model(torch.tensor([tokens]), use_cache=False).logits[0].float().numpy()


class MlxLm(Peer):
    def __init__(self, name):
        self.model, config = load_model(CHECKPOINTS / name)
        text = config.get("text_config", config)
        self.vocabulary = text["vocab_size"]
        chosen = text.get("num_experts_per_tok") or text.get("num_experts_per_token")
        for layer in self.model.layers:
            if "gate" in layer.mlp:
                self.watch(layer.mlp, chosen)

    def watch(self, block, chosen):
        gate, bias = block.gate, block.get("e_score_correction_bias")
        bias = None if bias is None else np.array(bias)

        def watched(x):
            logits = gate(x)
            self.note_routing(np.array(logits[0]), bias, chosen)
            return logits

        block.gate = watched

    def logits(self, tokens):
        return np.array(self.model(mx.array([tokens]))[0])
