"""vLLM's worker on a pretended card. Whatever would run the model only allocates as it would."""

from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.online.fp8 import OnlineLinearBase
from vllm.model_executor.model_loader.reload import meta
from vllm.v1.worker import extensible_kv_cache, gpu_worker
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.sample.prompt_logprob import CHUNK_SIZE

from vllm_hybrid_moe.plugin.description.building import OnMeta

META = torch.device("meta")
# Set for each case, before its workers are forked.
card = None
events = []


def _layout_of(tensor):
    """vLLM records it as `tensor.to("meta")`, which here would keep the tensor's memory."""
    with card.not_counting():
        layout = torch.empty_like(tensor.data)
    layout.__class__, layout.__dict__ = tensor.__class__, tensor.__dict__.copy()
    return layout


def _halves(*counts):
    size = sum(counts) * card.activations
    return torch.empty(round(size), dtype=torch.bfloat16, device=META)


class Runner(GPUModelRunner):
    def _attention_values(self, tokens, context):
        """`context` is None in the profile run, which leaves attention out."""
        layer = next(m for m in self.model.modules() if isinstance(m, Attention | MLAAttention))
        if isinstance(layer, Attention):
            # The projection, its normed and rotated copy, and the output.
            return tokens * (3 * layer.num_heads + 3 * layer.num_kv_heads) * layer.head_size
        key, value = layer.qk_head_dim, layer.v_head_dim
        chunk = layer.chunked_prefill_workspace_size
        expanded = layer.qk_nope_head_dim + value
        if context is None:
            return layer.num_heads * (tokens * (key + value) + chunk * expanded)
        # As in forward_mha: queries, two outputs, and the step's expanded keys and values.
        step = tokens * (key + 2 * value + expanded + key)
        # Then two more outputs, and a chunk of context beside what is left of the last.
        past = context and tokens * 2 * value + min(context, chunk) * (2 * expanded + key)
        return layer.num_heads * (step + past)

    def allocate_step(self, tokens, context, prompt_logprobs=False):
        flags = self.model.hybrid_moe.flags[:2].tolist()
        events.append(("step", flags))
        hidden = self.model_config.get_hidden_size()
        mlps = [m for name, m in self.model.named_modules() if name.endswith("gate_up_proj")]
        widest = max((m.output_size_per_partition for m in mlps), default=0)
        # The embeddings, the residual, and a block's input and output.
        _states = _halves(4 * tokens * hidden)
        _halves(self._attention_values(tokens, context))
        _halves(1.5 * tokens * widest)
        if prompt_logprobs and self.is_last_pp_rank:
            _halves(2 * min(tokens, CHUNK_SIZE) * self.vocab_size)

    def prepare_inputs(self, scheduler_output, *args, **kwargs):
        sizes = {"num_tokens": 1, "num_tokens_after_padding": 2}
        return SimpleNamespace(has_prefill=False, idx_mapping_np=[0], **sizes)

    def _dummy_run(self, num_tokens, *args, skip_attn=False, **kwargs):
        self.allocate_step(num_tokens, None if skip_attn else 0)
        return None, torch.empty(min(num_tokens, self.max_num_reqs), device=META)

    def _dummy_sampler_run(self, hidden_states):
        # The logits, and three float32 copies.
        _halves(7 * len(hidden_states) * self.vocab_size)

    def capture_model(self, *, profile_only=False):
        events.append(("capture", None))
        self._dummy_run(2)
        card.empty_cache()
        return card.take(card.graphs)

    def profile_cudagraph_memory(self):
        return 0 if self.cache_config.enable_extensible_kv_cache else card.graphs


class Worker(gpu_worker.Worker):
    """The plugin's worker goes on top of this, as on any `--worker-cls`."""

    def _validate_triton(self):
        pass

    def _scoped_allocator_max_split(self, max_split_size_mb):
        return MagicMock()

    def init_device(self):
        card.take(card.context)
        card.__enter__()
        later = patch.object(self, "_init_workspace_and_model_runner")
        with OnMeta(), later:
            super().init_device()
        self.device = self.device_config.device = META
        self._init_workspace_and_model_runner()

    def _make_model_runner(self):
        return Runner(self.vllm_config, self.device)

    def load_model(self, *, load_dummy_weights=False):
        from vllm_hybrid_moe.plugin.loading import HybridLoader

        def load_weights(loader, model, model_config):
            self._loaded = model.load_weights(loader.get_all_weights(model_config, model))

        # Until it is loaded, a layer that will be rounded is on the meta device with a GPU too.
        unloaded = card.not_counting()(OnlineLinearBase.create_weights)
        with (
            patch.object(HybridLoader, "load_weights", load_weights),
            patch.object(OnlineLinearBase, "create_weights", unloaded),
            patch.object(meta, "to_meta_tensor", _layout_of),
        ):
            super().load_model()

    def initialize_from_config(self, kv_cache_config):
        tensor = extensible_kv_cache.ExtensibleTensor

        def on_cuda(size, device, **options):
            return tensor(size, "cuda:0", **options)

        with patch.object(extensible_kv_cache, "ExtensibleTensor", on_cuda):
            super().initialize_from_config(kv_cache_config)

    def compile_or_warm_up_model(self):
        # FlashInfer tunes itself in a dummy run.
        def tune(worker):
            worker.model_runner._dummy_run(self.scheduler_config.max_num_batched_tokens)

        with (
            patch.object(gpu_worker, "kernel_warmup", tune),
            patch("vllm.compilation.compiler_interface.trigger_inductor_lazy_init"),
        ):
            return super().compile_or_warm_up_model()

    def execute_model(self, scheduler_output):
        if tokens := scheduler_output.total_num_scheduled_tokens:
            new = scheduler_output.scheduled_new_reqs
            context = sum(request.num_computed_tokens for request in new)
            wants_logprobs = any(request.sampling_params.prompt_logprobs for request in new)
            self.model_runner.prepare_inputs(scheduler_output)
            self.model_runner.allocate_step(tokens, context, wants_logprobs)
            self._requests = len(scheduler_output.num_scheduled_tokens)

    def sample_tokens(self, grammar_output):
        if self.model_runner.is_last_pp_rank:
            self.model_runner._dummy_sampler_run(range(self._requests))

    def report(self):
        """After the largest step that could come: a full one, at the end of the longest prompt."""
        from vllm_hybrid_moe.plugin.fitting import devices_for

        runner, model = self.model_runner, self.get_model()
        card.empty_cache()
        runner.prepare_inputs(None)
        runner.allocate_step(runner.max_num_tokens, runner.max_model_len, prompt_logprobs=True)
        if runner.is_last_pp_rank:
            runner._dummy_sampler_run(range(runner.max_num_reqs))

        def layers(kind):
            return {n: self._layer(n, m) for n, m in model.named_modules() if isinstance(m, kind)}

        experts, kv = model.hybrid_moe.experts, runner.extensible_kv_cache
        # What latent attention derives from its weights is forecast as working memory.
        loaded = (p for name, p in model.named_parameters() if ".W_U" not in name)
        weights = {p.untyped_storage()._cdata: p.untyped_storage() for p in loaded}
        return {
            "classes": [[base.__name__ for base in type(part).__mro__] for part in (self, runner)],
            "events": events,
            "recipe": experts.pack.origin.recipe,
            "linear": layers(LinearBase),
            "routed": layers(RoutedExperts),
            "dense": sum(storage.nbytes() for storage in weights.values()),
            "kv": kv.physical_bytes if kv else runner.kv_cache_config.kv_cache_tensors[0].size,
            "experts": experts.workspace.cache.nbytes,
            "pack": experts.workspace.cache.pack_bytes,
            "expected": devices_for(self.vllm_config).each.size,
            "idle": card.free,
        }

    def _layer(self, name, module):
        own = {key: values for key, values in module.named_parameters() if values.numel()}
        return {
            "method": type(module.quant_method).__name__,
            "bytes": sum(values.nbytes for values in own.values()),
            "unloaded": [key for key in own if f"{name}.{key}" not in self._loaded],
        }
