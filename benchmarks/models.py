"""Time and peak memory of patched models, and of the last layer with its loss or other results, beside their peers.

    python benchmarks/models.py CASE [CASE ...] [--device cuda] [--rounds 3] [--dtype bfloat16]

Each contender has a process of its own. They start together, and then take turns. Liger-Kernel joins on CUDA.
"""

import argparse
import itertools
import multiprocessing
import statistics
import time
from functools import partial

import torch
import torch.nn.functional as F

import nonlin as nl
import nonlin.torch
from nonlin.bench import memory
from nonlin.torch import Logits

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_HEAD = 2048, 576, 49_152  # tokens, width and vocabulary
LAYER = {}  # the dtype of a last layer, which each process sets
PATCHES = {
    "patch": {},
    "fuse_loss": {"fuse_loss": True},
    "fuse_loss, recompute": {"fuse_loss": True, "recompute": True},
}
ROPE = " + Liger's RoPE"


def apply(contender, model):
    if "Liger" in contender:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        others = dict.fromkeys(["fused_linear_cross_entropy", "rms_norm", "swiglu"], contender == "Liger")
        apply_liger_kernel_to_llama(model=model, **others)
    if (options := PATCHES.get(contender.removesuffix(ROPE))) is not None:
        nonlin.torch.patch(model, **options)


def training(model, shape):
    tokens = torch.randint(model.config.vocab_size, shape, device=model.device)

    def step(length=None):
        loss = model(input_ids=tokens[:, :length], labels=tokens[:, :length], use_cache=False).loss
        loss.backward()
        model.zero_grad()
        return loss.item()

    model.train()
    step(32)
    return step


def llama(contender, device):
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128_256}
    config = LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    apply(contender, model)
    return training(model, (8, 2048))


def pretrained(contender, device):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32).to(device)
    apply(contender, model)
    return model


def smollm2(contender, device):
    return training(pretrained(contender, device), (1, 2048))


def smollm2_with_lora(contender, device):
    import peft

    model = pretrained(contender, device)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return training(peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")), (1, 2048))


def decoding(contender, device):
    model, prompt = pretrained(contender, device), torch.arange(1000, 1004, device=device)[None]

    def step():
        return (
            model.generate(prompt, min_new_tokens=16, max_new_tokens=16, do_sample=False, pad_token_id=0).sum().item()
        )

    step()
    return step


def sampling(contender, device):
    """Draw 16 tokens for each of 16 sequences. Ours is the recipe in docs/logits.md."""
    model, prompts = pretrained(contender, device), torch.arange(1000, 1016, device=device)[:, None]
    settings = {"temperature": 0.7, "top_p": 0.9}

    def draw(input_ids, scores):
        return torch.full_like(scores, -torch.inf).scatter_(-1, nl.sample(scores, **settings)[:, None], 0.0)

    ours, theirs = {"do_sample": False, "logits_processor": [draw]}, {"do_sample": True, "top_k": 0, **settings}
    options = {"min_new_tokens": 16, "max_new_tokens": 16, "pad_token_id": 0} | (
        ours if contender == "nonlin" else theirs
    )
    return warmed_up(lambda: model.generate(prompts, **options).numel(), contender)


def eager_loss(x, matrix, labels):
    return F.cross_entropy(F.linear(x, matrix).float(), labels)


def random_layer(tokens, width, classes, device):
    """An input, a weight and labels."""
    x, matrix = (torch.randn(rows, width, device=device, **LAYER) for rows in (tokens, classes))
    return x, matrix / width**0.5, torch.randint(classes, (tokens,), device=device)


def warmed_up(step, contender):
    if contender != "eager":
        step()
    return step


def last_layer(tokens, width, classes, contender, device):
    x, matrix, labels = random_layer(tokens, width, classes, device)
    if contender == "its three products":
        matrix = F.pad(matrix, (0, 0, 0, -classes % 64))

        def products():
            total = torch.zeros_like(matrix)
            for rows in x.split(2048):
                logits = rows @ matrix.t()
                logits @ matrix
                total.addmm_(logits.t(), rows)
            return total[0, 0].item() * 0

        return products
    if contender == "Liger":
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy as function
    elif contender == "F.linear_cross_entropy":  # without options it does not chunk
        function = partial(F.linear_cross_entropy, options=torch.nn.LinearCrossEntropyOptions())
    else:
        function = nonlin.torch.linear_cross_entropy if contender == "nonlin" else eager_loss
    function = torch.compile(function) if contender == "torch.compile" else function

    def step():
        loss = function(x.requires_grad_(), matrix.requires_grad_(), labels)
        torch.autograd.grad(loss, (x, matrix))
        return loss.item()

    return warmed_up(step, contender)


def eager_scores(x, matrix, labels):
    z = F.linear(x, matrix).float()
    log_p = z.log_softmax(-1)
    return log_p.gather(-1, labels[:, None])[:, 0], -(log_p.exp() * log_p).sum(-1), z.argmax(-1)


def trl_scores(x, matrix, labels):
    """The function behind the fused head of TRL's trainers, with their chunks. It tells if a label is the top token."""
    from trl.kernels.chunked_logprob import ChunkedLogProbFunction

    wanted = ("log_probs", "entropy", "is_top1")
    return ChunkedLogProbFunction.apply(x, matrix, None, labels, 1.0, 32768, None, 1.0, wanted)


@nl.activation
def scores(z, labels):
    return -nl.cross_entropy(z, labels, reduction="none"), nl.entropy(z), z.argmax(-1)


def token_scores(contender, device, *, is_trained=False, bonus=0):
    """The log-probability, entropy and top token. The entropy is only logged, unless it earns a bonus."""
    x, matrix, labels = random_layer(*SMOLLM2_HEAD, device)
    leaves = [x.requires_grad_(), matrix.requires_grad_()] if is_trained else [x.requires_grad_()]
    function = {"eager": eager_scores, "TRL": trl_scores}.get(contender, lambda x, w, y: scores(Logits(x, w), y))
    advantages = torch.linspace(-1, 2, len(x), device=device)

    def step():
        log_p, entropy, *_ = function(x, matrix, labels)
        gain = (advantages * log_p + bonus * entropy if bonus else advantages * log_p).mean()
        torch.autograd.grad(gain, leaves)
        return (gain + entropy.mean()).item()

    return warmed_up(step, contender)


def distillation(contender, device):
    (teacher_x, teacher, _), (x, matrix, _) = (random_layer(*SMOLLM2_HEAD, device) for _ in range(2))
    leaves = x.requires_grad_(), matrix.requires_grad_()

    def eager():
        log_p, log_q = (F.linear(*layer).float().log_softmax(-1) for layer in ((teacher_x, teacher), leaves))
        return F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)

    def ours():
        return nl.kl_divergence(Logits(teacher_x, teacher), Logits(x, matrix), reduction="mean")

    def step():
        torch.autograd.grad(loss := eager() if contender == "eager" else ours(), leaves)
        return loss.item()

    return warmed_up(step, contender)


LOSSES = ["eager", "torch.compile", "F.linear_cross_entropy", "Liger", "its three products", "nonlin"]
SCORES = ["eager", "TRL", "nonlin"]
CASES = {
    "llama": (llama, ["unpatched", "Liger", "patch", "fuse_loss", "fuse_loss" + ROPE, "fuse_loss, recompute" + ROPE]),
    "smollm2": (smollm2, ["unpatched", "patch", "fuse_loss", "fuse_loss, recompute"]),
    "smollm2-lora": (smollm2_with_lora, ["unpatched", "fuse_loss"]),
    "smollm2-decoding": (decoding, ["unpatched", "patch"]),
    "llama-loss": (partial(last_layer, 16384, 2048, 128_256), LOSSES),
    "gpt2-loss": (partial(last_layer, 8192, 768, 50_257), LOSSES),
    "smollm2-loss": (partial(last_layer, *SMOLLM2_HEAD), LOSSES),
    "smollm2-scores": (token_scores, SCORES),
    "smollm2-scores-bonus": (partial(token_scores, bonus=0.01), SCORES),
    "smollm2-scores-trained": (partial(token_scores, is_trained=True), SCORES),
    "smollm2-kl": (distillation, ["eager", "nonlin"]),
    "smollm2-sampling": (sampling, ["Transformers", "nonlin"]),
}


def peak_bytes(step, device):
    """The most that the step's tensors occupy, above what was there before it."""
    if device == "cpu":
        return memory.peak_bytes(step)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


def timed(step, device):
    """A median, and the step's result. On CUDA a first step refills the allocator's cache."""
    seconds, until = [], time.perf_counter() + 0.5
    while len(seconds) < (4 if device == "cuda" else 1) or time.perf_counter() < until:
        start = time.perf_counter()
        result = step()  # which waits for the device
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[device == "cuda" :]), result


def serve(case, contender, device, dtype, pipe):
    torch.manual_seed(0)
    LAYER["dtype"] = getattr(torch, dtype)
    step, answer = CASES[case][0](contender, device), None
    while True:
        torch.cuda.empty_cache()
        pipe.send((answer, torch.cuda.memory_allocated()))
        answer = pipe.recv()(step, device)


class Contender:
    def __init__(self, case, name, device, dtype):
        context = multiprocessing.get_context("spawn")
        self.name, (self.pipe, theirs) = name, context.Pipe()
        self.process = context.Process(target=serve, args=(case, name, device, dtype, theirs), daemon=True)
        self.process.start()
        theirs.close()

    def ask(self, measure):
        self.pipe.send(measure)
        answer, self.resident = self.pipe.recv()
        return answer


def compare(case, contenders, rounds):
    peaks = [contender.ask(peak_bytes) for contender in contenders]
    answers = [[contender.ask(timed) for contender in contenders] for _ in range(rounds)]
    print(f"\n| {case} | ms | times as fast | peak GiB, above weights and inputs | with them, on CUDA | result |")
    print("|---|--:|--:|--:|--:|--:|")
    for index, (contender, peak) in enumerate(zip(contenders, peaks, strict=True)):
        seconds = statistics.median(turn[index][0] for turn in answers)
        ratio = statistics.median(turn[0][0] / turn[index][0] for turn in answers)
        total = f"{(peak + contender.resident) / 2**30:.2f}" if contender.resident else ""
        figures = f"{seconds * 1e3:,.1f} | {ratio:.2f} | {peak / 2**30:.2f} | {total} | {answers[0][index][1]:.4f}"
        print(f"| {contender.name} | {figures} |", flush=True)
        contender.process.terminate()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", metavar="CONTENDER", help="beside the first of each case")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), help="of a last layer; bfloat16 on CUDA by default")
    options = parser.parse_args()
    dtype = options.dtype or ("bfloat16" if options.device == "cuda" else "float32")
    fields = {}
    for case in options.cases:
        first, *others = CASES[case][1]
        names = [name for name in others if name in (options.only or others)]
        names = [name for name in names if options.device == "cuda" or "Liger" not in name]
        fields[case] = [Contender(case, name, options.device, dtype) for name in (first, *names)]
    for contender in itertools.chain(*fields.values()):
        contender.pipe.recv()
    where = torch.cuda.get_device_name() if options.device == "cuda" else f"{torch.get_num_threads()} threads"
    print(f"torch {torch.__version__}, {where}")
    for case, contenders in fields.items():
        compare(case, contenders, options.rounds)


if __name__ == "__main__":
    main()
