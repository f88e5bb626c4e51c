"""Small transformers models with random weights, and the measure of an error."""

import tokenizers
import torch
import transformers

import ltbind.torch
from tests.torch.microscaled import decoded

MICROSCALED = ["mxfp8", "mxfp8-weight", "mxfp4-weight", "nvfp4", "nvfp4-weight"]
# Those with float32 scales, which ltbind 0.1 had.
EIGHT_BIT = ["fp8", "fp8-tensor", "fp8-block", "fp8-weight", "fp8-block-weight"]
EIGHT_BIT += ["int8", "int8-weight"]

_SIZES = {"vocab_size": 96, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "eos_token_id": None}


def llama(device="cpu", dtype=torch.bfloat16):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**_SIZES))
    return model.to(device, dtype).eval()


def gpt2(device="cpu", dtype=torch.bfloat16):
    ends = {"bos_token_id": None, "eos_token_id": None}
    config = transformers.GPT2Config(vocab_size=96, n_embd=64, n_layer=2, n_head=2, **ends)
    return transformers.GPT2LMHeadModel(config).to(device, dtype).eval()


def t5(device="cpu", dtype=torch.bfloat16):
    sizes = {"vocab_size": 96, "d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 1}
    config = transformers.T5Config(**sizes, num_heads=4, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config).to(device, dtype).eval()


def tokens(device, count=12):
    return torch.randint(3, 96, (2, count), device=device)


def tokenizer():
    """Its words are w0 to w63."""
    words = {f"w{number}": number for number in range(64)}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w1"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    options = {"pad_token": "w0", "model_max_length": 32}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, **options)


def assert_same_bits(found, expected):
    states = map(ltbind.torch.plain_state, (found, expected))
    torch.testing.assert_close(*states, rtol=0, atol=0, check_device=False)


def assert_same_numbers(found, expected):
    """The same bits, but a power of two may have moved between the two scales of NVFP4."""

    def state_of(model):
        state = ltbind.torch.plain_state(model)
        for key in [key for key in state if key.endswith("weight_global_scale")]:
            blocks = key.replace("_global", "")
            state[blocks] = state[blocks].view(torch.float8_e4m3fn).float() * state.pop(key)
        return state

    states = map(state_of, (found, expected))
    torch.testing.assert_close(*states, rtol=0, atol=0, check_device=False)


def error(y, expected):
    return float(((y.double() - expected.double()).norm() / expected.double().norm()).detach())


def rounded(x, dtype, mode, *, is_weight=False):
    """A matrix after quantising, in float64. A weight's global scale is a power of two."""
    values, scale = ltbind.quantize(x.detach(), dtype, mode=mode)
    if mode == "1x16":
        if is_weight:
            whole = scale[1].double().log2().ceil().exp2().float()
            values, scale = ltbind.quantize(x.detach(), dtype, mode=mode, scale=whole)
        return decoded(values, *scale).to(x.device)
    if mode == "1x32":
        return decoded(values, scale).to(x.device)
    if mode == "128x128":
        scale = scale.repeat_interleave(128, 0)[: len(x)]
    if mode.endswith("x128"):
        scale = scale.repeat_interleave(128, 1)[:, : x.shape[1]]
    return values.double() * (scale[:, None] if mode == "vector" else scale).double()
