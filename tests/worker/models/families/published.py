"""Published checkpoints: the values in their config.json, and the names of their tensors.

Values that change no logit, such as token ids, are left out, and so are the vision towers' sizes.
In a name, {a,b} stands for both, and # for the number of a layer or of an expert.

The values are from copies in public repositories. Those of GLM-4.5, gemma-4-12B, Ministral-8B and
Mistral-Small-3.1 are pieced together from excerpts, and a few could not be confirmed.
"""

from typing import NamedTuple


class Published(NamedTuple):
    config: dict
    names: list[str]  # of the text model
    unused: tuple[str, ...] = ()  # some that are stored as well. # is the last layer's number
    stacked: bool = False  # its experts are stored as they are in memory


def layers(kind, period, count):
    return ([f"{kind}_attention"] * (period - 1) + ["full_attention"]) * (count // period)


def sizes(layers, hidden, inner, heads, kv_heads, vocabulary, positions, epsilon, **others):
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        **({"intermediate_size": inner} if inner else {}),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": positions,
        "rms_norm_eps": epsilon,
        **others,
    }


def text_only(model_type, text, tied=False):
    return {"model_type": model_type, "tie_word_embeddings": tied, **text}


def with_vision(model_type, text, tied=False):
    text = {"model_type": f"{model_type}_text"} | text
    return {"model_type": model_type, "tie_word_embeddings": tied, "text_config": text}


def named(*in_layers, stem="model", head="lm_head", others=()):
    outside = [f"{stem}.{name}.weight" for name in ("embed_tokens", "norm", *others)]
    outside += [f"{head}.weight"] if head else []
    return [*outside, *(f"{stem}.layers.#.{name}" for group in in_layers for name in group)]


BESIDE_VISION = "model.language_model"
NORMS = ["{input,post_attention}_layernorm.weight"]
ATTENTION = ["self_attn.{q,k,v,o}_proj.weight"]
QK_NORMS = ["self_attn.{q,k}_norm.weight"]
MLP = ["mlp.{gate,up,down}_proj.weight"]
EXPERTS = ["mlp.gate.weight", "mlp.experts.#.{gate,up,down}_proj.weight"]
STACKED_EXPERTS = ["mlp.gate.weight", "mlp.experts.{gate_up,down}_proj"]
QWEN3 = [*NORMS, *ATTENTION, *QK_NORMS]
RECURRENCE = ["linear_attn.{A_log,dt_bias}", "linear_attn.{conv1d,norm,out_proj}.weight"]
QWEN3_5 = [*QWEN3, *RECURRENCE, "linear_attn.in_proj_{qkv,z,a,b}.weight"]
QWEN_SHARED = ["mlp.shared_expert.{gate,up,down}_proj.weight", "mlp.shared_expert_gate.weight"]
QWEN_MTP = ("mtp.fc.weight", "mtp.layers.0.self_attn.q_proj.weight")
GLM = [*NORMS, *ATTENTION, *MLP, *EXPERTS, "self_attn.{q,k,v}_proj.bias"]
GLM += ["mlp.gate.e_score_correction_bias", "mlp.shared_experts.{gate,up,down}_proj.weight"]
GEMMA4 = [*QWEN3, *MLP, "{pre,post}_feedforward_layernorm.weight", "layer_scalar"]
PHI = [*NORMS, "self_attn.{qkv,o}_proj.weight", "mlp.{gate_up,down}_proj.weight"]
OLMO = [*ATTENTION, *QK_NORMS, *MLP, "post_{attention,feedforward}_layernorm.weight"]

QWEN3_EXPERTS = {
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1536,
    "norm_topk_prob": True,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}
HYBRID = {
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
}
QWEN3_5_VALUES = HYBRID | {
    "attn_output_gate": True,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000000,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}
GLM_VALUES = {
    "head_dim": 128,
    "attention_bias": True,
    "partial_rotary_factor": 0.5,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "n_group": 1,
    "topk_group": 1,
}
GEMMA4_VALUES = {
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_activation": "gelu_pytorch_tanh",
    "final_logit_softcapping": 30.0,
    "tie_word_embeddings": True,
    "vocab_size_per_layer_input": 262144,
    "rope_parameters": {
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": 1e6,
            "partial_rotary_factor": 0.25,
        },
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
}
LARGE_GEMMA4 = GEMMA4_VALUES | {
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "sliding_window": 1024,
    "use_bidirectional_attention": "vision",
}
YARN = {"rope_type": "yarn", "beta_fast": 32.0, "beta_slow": 1.0}
# The first 31 of Phi-4-mini's long factors rise by a constant ratio.
PHI_LONG = [1.118320672**n for n in range(31)] + [32.03, 32.1, 32.13, 32.23, 32.6, 32.61, 32.64]
PHI_LONG += [32.66, 32.7, 32.71, 32.93, 32.97, 33.28, 33.49, 33.5, 44.16, 47.77]

# fmt: off
PUBLISHED = {
    "Qwen3-235B-A22B": Published(
        text_only("qwen3_moe", sizes(
            94, 4096, 12288, 64, 4, 151936, 40960, 1e-6, **QWEN3_EXPERTS, rope_theta=1e6,
            rope_scaling=None, sliding_window=None, use_sliding_window=False,
        )),
        named(QWEN3, EXPERTS),
    ),
    "Qwen3-VL-2B": Published(
        with_vision("qwen3_vl", sizes(
            28, 2048, 6144, 16, 8, 151936, 262144, 1e-6, head_dim=128, rope_theta=5000000,
            tie_word_embeddings=True,
        ), tied=True),
        named(QWEN3, MLP, stem=BESIDE_VISION, head=None),
    ),
    "Qwen3-VL-235B-A22B": Published(
        with_vision("qwen3_vl_moe", sizes(
            94, 4096, 12288, 64, 4, 151936, 262144, 1e-6, **QWEN3_EXPERTS, rope_theta=5000000,
        )),
        named(QWEN3, STACKED_EXPERTS, stem=BESIDE_VISION),
        stacked=True,
    ),
    "Qwen3-Next-80B-A3B": Published(
        text_only("qwen3_next", sizes(
            48, 2048, 5120, 16, 2, 151936, 262144, 1e-6, **HYBRID, linear_num_value_heads=32,
            num_experts=512, num_experts_per_tok=10, moe_intermediate_size=512,
            shared_expert_intermediate_size=512, norm_topk_prob=True, decoder_sparse_step=1,
            mlp_only_layers=[], partial_rotary_factor=0.25, rope_theta=10000000, rope_scaling=None,
        )),
        named(QWEN3, RECURRENCE, ["linear_attn.in_proj_{qkvz,ba}.weight"], EXPERTS, QWEN_SHARED),
        QWEN_MTP,
    ),
    "Qwen3.5-122B-A10B": Published(
        with_vision("qwen3_5_moe", sizes(
            48, 3072, None, 32, 2, 248320, 262144, 1e-6, **QWEN3_5_VALUES,
            layer_types=layers("linear", 4, 48), linear_num_value_heads=64, num_experts=256,
            num_experts_per_tok=8, moe_intermediate_size=1024,
            shared_expert_intermediate_size=1024, mlp_only_layers=[],
        )),
        named(QWEN3_5, STACKED_EXPERTS, QWEN_SHARED, stem=BESIDE_VISION),
        QWEN_MTP,
        stacked=True,
    ),
    "Qwen3.6-27B": Published(
        with_vision("qwen3_5", sizes(
            64, 5120, 17408, 24, 4, 248320, 262144, 1e-6, **QWEN3_5_VALUES,
            layer_types=layers("linear", 4, 64), linear_num_value_heads=48,
            output_gate_type="swish", partial_rotary_factor=0.25, tie_word_embeddings=False,
        )),
        named(QWEN3_5, MLP, stem=BESIDE_VISION),
        QWEN_MTP,
    ),
    "Mixtral-8x7B": Published(
        text_only("mixtral", sizes(
            32, 4096, 14336, 32, 8, 32000, 32768, 1e-5, num_local_experts=8,
            num_experts_per_tok=2, rope_theta=1e6, sliding_window=None,
        )),
        named(NORMS, ATTENTION, ["block_sparse_moe.{gate,experts.#.w1,experts.#.w2}.weight"],
              ["block_sparse_moe.experts.#.w3.weight"]),
    ),
    "GLM-4.5": Published(
        text_only("glm4_moe", sizes(
            92, 5120, 12288, 96, 8, 151552, 131072, 1e-5, **GLM_VALUES, n_routed_experts=160,
            moe_intermediate_size=1536, first_k_dense_replace=3, routed_scaling_factor=2.5,
            use_qk_norm=True, rope_theta=1000000, num_nextn_predict_layers=1,
        )),
        named(GLM, QK_NORMS),
        ("model.layers.#+1.eh_proj.weight", "model.layers.#+1.self_attn.q_proj.weight"),
    ),
    "GLM-4.5V": Published(
        with_vision("glm4v_moe", sizes(
            46, 4096, 10944, 96, 8, 151552, 65536, 1e-5, **GLM_VALUES, n_routed_experts=128,
            moe_intermediate_size=1408, first_k_dense_replace=1, rope_parameters={
                "rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5,
                "mrope_section": [8, 12, 12],
            },
        )),
        named(GLM, stem=BESIDE_VISION),
    ),
    "gpt-oss-20b": Published(
        text_only("gpt_oss", sizes(
            24, 2880, 2880, 64, 8, 201088, 131072, 1e-5, head_dim=64, attention_bias=True,
            layer_types=layers("sliding", 2, 24), sliding_window=128, num_local_experts=32,
            num_experts_per_tok=4, swiglu_limit=7.0, rope_theta=150000, rope_scaling=YARN | {
                "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False,
            },
        )),
        named(NORMS, ["self_attn.{q,k,v,o}_proj.{weight,bias}", "self_attn.sinks"],
              ["mlp.router.{weight,bias}", "mlp.experts.{gate_up,down}_proj{,_bias}"]),
    ),
    "gemma-4-E2B": Published(
        with_vision("gemma4", sizes(
            35, 1536, 6144, 8, 1, 262144, 131072, 1e-6, **GEMMA4_VALUES, sliding_window=512,
            layer_types=layers("sliding", 5, 35), num_kv_shared_layers=20,
            hidden_size_per_layer_input=256, use_double_wide_mlp=True,
            num_global_key_value_heads=None, use_bidirectional_attention=None,
        ), tied=True),
        named(GEMMA4, ["{per_layer_input_gate,per_layer_projection}.weight"],
              ["post_per_layer_input_norm.weight"], stem=BESIDE_VISION, head=None,
              others=["embed_tokens_per_layer", "per_layer_{model_projection,projection_norm}"]),
        tuple(f"{BESIDE_VISION}.layers.#.self_attn.{n}.weight" for n in ("k_norm", "v_proj")),
    ),
    "gemma-4-12B": Published(
        with_vision("gemma4_unified", sizes(
            48, 3840, 15360, 16, 8, 262144, 262144, 1e-6, **LARGE_GEMMA4,
            layer_types=layers("sliding", 6, 48), num_global_key_value_heads=1,
        ), tied=True),
        named(GEMMA4, stem=BESIDE_VISION, head=None),
    ),
    "gemma-4-26B-A4B": Published(
        with_vision("gemma4", sizes(
            30, 2816, 2112, 16, 8, 262144, 262144, 1e-6, **LARGE_GEMMA4,
            layer_types=layers("sliding", 6, 30), num_global_key_value_heads=2,
            enable_moe_block=True, num_experts=128, top_k_experts=8, moe_intermediate_size=704,
        ), tied=True),
        named(GEMMA4, ["experts.{gate_up,down}_proj", "router.{proj.weight,scale}"],
              ["router.per_expert_scale", "pre_feedforward_layernorm_2.weight"],
              ["post_feedforward_layernorm_{1,2}.weight"], stem=BESIDE_VISION, head=None),
    ),
    "gemma-4-31B": Published(
        with_vision("gemma4", sizes(
            60, 5376, 21504, 32, 16, 262144, 262144, 1e-6, **LARGE_GEMMA4,
            layer_types=layers("sliding", 6, 60), num_global_key_value_heads=4,
        ), tied=True),
        named(GEMMA4, stem=BESIDE_VISION, head=None),
    ),
    "Ministral-8B": Published(
        text_only("ministral", sizes(
            36, 4096, 12288, 32, 8, 131072, 32768, 1e-5, head_dim=128, rope_theta=1e8,
            sliding_window=32768, layer_types=layers("sliding", 4, 36)[::-1],
        )),
        named(NORMS, ATTENTION, MLP),
    ),
    "Mistral-Small-3.1": Published(
        with_vision("mistral3", sizes(
            40, 5120, 32768, 32, 8, 131072, 131072, 1e-5, model_type="mistral", head_dim=128,
            rope_theta=1e9, sliding_window=None,
        )),
        named(NORMS, ATTENTION, MLP, stem="language_model.model", head="language_model.lm_head"),
    ),
    "Devstral-Small-2": Published(
        with_vision("mistral3", sizes(
            40, 5120, 32768, 32, 8, 131072, 393216, 1e-5, model_type="ministral3", head_dim=128,
            sliding_window=None, rope_parameters=YARN | {
                "rope_theta": 1e8, "factor": 48.0, "original_max_position_embeddings": 8192,
                "llama_4_scaling_beta": 0.1, "mscale": 1.0, "mscale_all_dim": 1.0, "type": "yarn",
            },
        )),
        named(NORMS, ATTENTION, MLP, stem="language_model.model", head="language_model.lm_head"),
    ),
    "phi-4": Published(
        text_only("phi3", sizes(
            40, 5120, 17920, 40, 10, 100352, 16384, 1e-5, rope_theta=250000.0, rope_scaling=None,
            original_max_position_embeddings=16384, sliding_window=None,
        )),
        named(PHI),
    ),
    "Phi-4-mini": Published(
        text_only("phi3", sizes(
            32, 3072, 8192, 24, 8, 200064, 131072, 1e-5, rope_theta=1e4, sliding_window=262144,
            original_max_position_embeddings=4096, partial_rotary_factor=0.75,
            rope_scaling={"type": "longrope", "short_factor": [1.0] * 48, "long_factor": PHI_LONG},
        ), tied=True),
        named(PHI, head=None),
    ),
    "OLMo-2-7B": Published(
        text_only("olmo2", sizes(
            32, 4096, 11008, 32, 32, 100352, 4096, 1e-6, rope_theta=500000, rope_scaling=None,
        )),
        named(OLMO),
    ),
    "Olmo-3.1-32B": Published(
        text_only("olmo3", sizes(
            64, 5120, 27648, 40, 8, 100278, 65536, 1e-6, layer_types=layers("sliding", 4, 64),
            sliding_window=4096, rope_theta=500000, rope_scaling=YARN | {
                "factor": 8.0, "original_max_position_embeddings": 8192,
                "attention_factor": 1.2079441541679836,
            },
        )),
        named(OLMO),
    ),
}
# fmt: on
