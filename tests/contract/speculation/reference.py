"""EAGLE in float32 from transformers' own layers, with no cache. It shares no code with jaxinfer."""

import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from tests.contract.speculation.heads import LAYER


class Reference:
    """`config` and `weights` are a head in its original layout."""

    def __init__(self, target, config, weights):
        self.target = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
        self.config, self.weights = config, {name: value.float() for name, value in weights.items()}
        self.third = "draft_vocab_size" in config
        self.embedding = self.weights.get("embed_tokens.weight", self.target.model.embed_tokens.weight)
        size = config.get("draft_vocab_size", config["vocab_size"])
        self.target_ids = torch.arange(size) + weights.get("d2t", 0)

        settings = {key: config[key] for key in (*LAYER, "head_dim") if key in config}
        decoder = AutoModel.from_config(AutoConfig.for_model(**settings), attn_implementation="eager")
        self.layer, self.rope = decoder.layers[0], decoder.rotary_emb
        for name, parameter in self.layer.named_parameters():
            if self.third or name != "input_layernorm.weight":
                parameter.data = self.weights[("midlayer." if self.third else "layers.0.") + name]

    def norm(self, name, x):
        return torch.rms_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], self.config["rms_norm_eps"])

    @torch.no_grad()
    def states(self, tokens):
        """What the head is given of the target, at each position."""
        output = self.target.model(torch.tensor([tokens]), output_hidden_states=True)
        if not self.third:
            return output.last_hidden_state[0]
        depth = self.target.config.num_hidden_layers
        taps = self.config.get("eagle_aux_hidden_state_layer_ids", [2, depth // 2, depth - 3])
        entering = [output.hidden_states[tap][0] for tap in taps]
        if self.config.get("fc_norm"):
            entering = [self.norm(f"fc_norm.{index}", state) for index, state in enumerate(entering)]
        joined = torch.cat(entering, -1)
        if self.config.get("norm_before_fc"):
            joined = self.norm("input_norm", joined)
        return joined @ self.weights["fc.weight"].T

    @torch.no_grad()
    def step(self, states, next_tokens, first=0):
        """The last row's logits and next state. Row i is at position `first + i`."""
        embedded = self.embedding[next_tokens]
        if self.third:
            normed = self.norm("midlayer.hidden_norm", states)
            x = normed if self.config.get("norm_before_residual") else states
            read = torch.cat([self.layer.input_layernorm(embedded), normed], -1)
        else:
            x = torch.cat([embedded, states], -1) @ self.weights["fc.weight"].T
            x = read = x + self.weights.get("fc.bias", 0)
        rotation = self.rope(x, first + torch.arange(len(x))[None])
        causal = torch.full((1, 1, len(x), len(x)), -torch.inf).triu(1)
        x = (
            x[-1]
            + self.layer.self_attn(read[None], position_embeddings=rotation, attention_mask=causal)[0][0, -1]
        )
        x = x + self.layer.mlp(self.layer.post_attention_layernorm(x))
        if not self.third:
            return self.target.lm_head(x), x
        normed = self.norm("norm", x)
        return normed @ self.weights["lm_head.weight"].T, normed if self.config.get("norm_output") else x

    def draft_logits(self, states, known, drafts, first=0):
        """One row for each draft after the tokens `known`. The states before `first` are hidden."""
        states, next_tokens, rows = states[first : len(known) - 1], known[first + 1 :], []
        for draft in drafts:
            logits, state = self.step(states, next_tokens, first)
            states, next_tokens = torch.cat([states, state[None]]), [*next_tokens, draft]
            rows.append(logits)
        return torch.stack(rows).numpy()
