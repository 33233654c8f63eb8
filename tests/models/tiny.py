"""Real pipelines, a few channels wide, with seeded random weights."""

import diffusers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

# With no merges, each character of a prompt is a token.
CHARACTERS = sorted(ByteLevel.alphabet())
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant{{ '\n' }}"
)


def stable_diffusion(in_channels=4, kind=diffusers.StableDiffusionPipeline):
    torch.manual_seed(0)
    return kind(
        vae=_vae(),
        text_encoder=transformers.CLIPTextModel(_clip_config()),
        tokenizer=_clip_tokenizer(),
        unet=_unet(in_channels=in_channels, cross_attention_dim=16),
        scheduler=_noisy_scheduler(),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def stable_diffusion_xl():
    torch.manual_seed(0)
    return diffusers.StableDiffusionXLPipeline(
        vae=_vae(),
        text_encoder=transformers.CLIPTextModel(_clip_config()),
        text_encoder_2=transformers.CLIPTextModelWithProjection(_clip_config()),
        tokenizer=_clip_tokenizer(),
        tokenizer_2=_clip_tokenizer(),
        unet=_unet(
            cross_attention_dim=2 * 16,
            addition_embed_type="text_time",
            addition_time_embed_dim=4,
            projection_class_embeddings_input_dim=6 * 4 + 16,
        ),
        scheduler=_noisy_scheduler(),
    )


def flux2_klein():
    torch.manual_seed(0)
    tokenizer = qwen_tokenizer()
    pipeline = diffusers.Flux2KleinPipeline(
        vae=_vae(diffusers.AutoencoderKLFlux2),
        # The pipeline reads the states after layers 9, 18 and 27.
        text_encoder=qwen(tokenizer, layers=28),
        tokenizer=tokenizer,
        transformer=diffusers.Flux2Transformer2DModel(
            in_channels=16,
            num_layers=1,
            num_single_layers=1,
            attention_head_dim=8,
            num_attention_heads=2,
            joint_attention_dim=3 * 8,
            timestep_guidance_channels=16,
            axes_dims_rope=(2, 2, 2, 2),
            guidance_embeds=False,
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        is_distilled=True,
    )
    # Attention must be sharp, or a reference image is lost among the prompt's 512 tokens.
    for name, weights in pipeline.transformer.named_parameters():
        if name.endswith(("norm_q.weight", "norm_k.weight")):
            weights.data.fill_(3)
    return pipeline


def qwen_tokenizer():
    tokenizer = transformers.Qwen2Tokenizer(vocab=_numbered([*CHARACTERS, "<|endoftext|>"]))
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.chat_template = CHAT_TEMPLATE
    return tokenizer


def qwen(tokenizer, layers=2):
    config = transformers.Qwen3Config(
        vocab_size=len(tokenizer),
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=layers,
        num_attention_heads=1,
        num_key_value_heads=1,
        head_dim=8,
        initializer_range=0.5,
    )
    return transformers.Qwen3ForCausalLM(config)


def _numbered(tokens):
    return {token: number for number, token in enumerate(tokens)}


def _clip_tokenizer():
    endings = [f"{character}</w>" for character in CHARACTERS]
    vocab = _numbered(["<|startoftext|>", "<|endoftext|>", *CHARACTERS, *endings])
    return transformers.CLIPTokenizer(vocab=vocab, model_max_length=77)


def _clip_config():
    return transformers.CLIPTextConfig(
        vocab_size=2 + 2 * len(CHARACTERS),
        hidden_size=16,
        intermediate_size=16,
        projection_dim=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        bos_token_id=0,
        eos_token_id=1,
    )


def _vae(kind=diffusers.AutoencoderKL):
    return kind(
        block_out_channels=(8,) * 4,
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        layers_per_block=1,
        latent_channels=4,
        norm_num_groups=4,
    )


def _unet(**config):
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8, 16),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        attention_head_dim=2,
        norm_num_groups=4,
        **config,
    )


def _noisy_scheduler():
    """It draws noise at every step, which is the harder case for a seed."""
    return diffusers.EulerAncestralDiscreteScheduler(
        beta_schedule="scaled_linear", beta_start=0.00085, beta_end=0.012, steps_offset=1
    )
