"""Tiny models of any of transformers' architectures, with random weights."""

import torch
import transformers

VOCABULARY = 200
WINDOW = 12
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size",
    64: "hidden_size d_model n_embd lru_width block_dim conv_dim word_embed_proj_dim "
    "hidden_size_global mamba_d_ssm",
    96: "intermediate_size ffn_dim d_ff encoder_ffn_dim decoder_ffn_dim n_inner dff "
    "ffn_hidden_size intermediate_size_mlp dense_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "kv_lora_rank q_lora_rank expert_ffn_hidden_size",
    16: "head_dim d_kv v_head_dim linear_key_head_dim linear_value_head_dim global_head_dim "
    "hidden_size_per_layer_input num_mel_bins max_source_positions mamba_d_state kv_channels",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: "num_hidden_layers n_layer num_layers num_attention_heads n_head num_heads n_heads "
    "encoder_attention_heads decoder_attention_heads num_experts num_local_experts "
    "n_routed_experts linear_num_key_heads linear_num_value_heads",
    2: "num_key_value_heads encoder_layers decoder_layers num_decoder_layers num_experts_per_tok",
    1: "n_group topk_group first_k_dense_replace decoder_start_token_id bos_token_id",
    0: "pad_token_id num_kv_shared_layers",
    WINDOW: "sliding_window attention_chunk_size window_size",
}
_SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
_LAYER_LISTS = ("layer_types", "mlp_layer_types", "no_rope_layers", "layers_block_type")


def _shrink(values):
    """Takes a default config's values, and keeps those that are to be changed."""
    small = {name: size for name, size in _SIZES.items() if isinstance(values.get(name), int)}
    if "qk_rope_head_dim" in small:
        small |= {"num_key_value_heads": 4, "head_dim": 8}
    for name in _LAYER_LISTS:
        if isinstance(values.get(name), list):
            kinds = list(dict.fromkeys(values[name]))
            small[name] = (kinds * 4)[:4]
    return small


def tiny(architecture, device, **changes):
    kind = transformers.CONFIG_MAPPING[architecture]
    config = kind(**_shrink(kind().to_dict()) | changes)
    auto = transformers.AutoModelForCausalLM
    if config.is_encoder_decoder:
        is_speech = architecture == "whisper"
        auto = (
            transformers.AutoModelForSpeechSeq2Seq
            if is_speech
            else transformers.AutoModelForSeq2SeqLM
        )
    return _with_weights(auto, config, device)


def tiny_with_vision(device):
    """A Qwen2-VL. Token 2 stands for two by two patches of an image."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    config = transformers.Qwen2VLConfig(
        text_config=_shrink(transformers.Qwen2VLTextConfig().to_dict()) | {"rope_parameters": rope},
        vision_config={
            "depth": 1,
            "embed_dim": 32,
            "hidden_size": 64,
            "num_heads": 2,
            "patch_size": 2,
        },
        image_token_id=2,
    )
    return _with_weights(transformers.AutoModelForImageTextToText, config, device)


def _with_weights(auto, config, device):
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32).eval()
    # The usual small weights repeat one token, whatever the cache holds.
    for weight in model.parameters():
        if weight.dim() > 1:
            weight.data.normal_(0, 1.5 * weight.shape[-1] ** -0.5)
    model.generation_config = transformers.GenerationConfig(
        pad_token_id=0, decoder_start_token_id=1, bos_token_id=1
    )
    return model.to(device)


def prompts(model, lengths):
    """Inputs for `generate`, padded on the side that the model needs."""
    if model.main_input_name == "input_features":
        return {"input_features": torch.randn(len(lengths), 16, 32).to(model.device)}
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = (mask if model.config.is_encoder_decoder else mask.flip(1)).long()
    ids = torch.randint(3, VOCABULARY, mask.shape) * mask
    return {"input_ids": ids.to(model.device), "attention_mask": mask.to(model.device)}
