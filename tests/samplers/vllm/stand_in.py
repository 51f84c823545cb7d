"""A fake vLLM 0.33 or 0.32 server, with their faults, that computes with plain transformers."""

import copy
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import peft
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer, TopKLogitsWarper, TopPLogitsWarper

from tests.tiny import plain_model


class RefusalError(Exception):
    pass


class StandIn:
    def __init__(self, folder, *, processed=True, context=512, lora_rank=16, dtype="float32", sequences=64):
        self.folder, self.processed, self.context, self.lora_rank = folder, processed, context, lora_rank
        self.dtype, self.sequences = dtype, sequences
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.state = threading.Condition()
        self.answers = {}  # by path: (status, body) to give before any true answer
        self.requests, self.headers, self.calls = [], [], []
        self.asleep, self.calls_while_asleep = False, []  # on a GPU, most would touch memory that is not mapped
        self.hold_at = None  # requests stall at this many tokens, until the next pause
        self.held = self.aborts = self.port = 0
        self.skipped = ()  # reloading silently leaves out weights whose names hold one of these
        self.sees_files, self.chunks = True, False
        self.rejects_while_paused = True  # as 0.33 does; 0.32 queues the request
        self.before_generate = lambda: None
        self.device, self.hf_overrides, self.tensor_parallel, self.pipeline_parallel = "cpu", {}, 1, 1
        self.unread_failures = 0  # of other workers, after vLLM has reported the first one's
        self.start()

    def start(self):
        self.model = plain_model(self.folder).to(getattr(torch, self.dtype)).requires_grad_(False)
        self.model.lm_head.weight = torch.nn.Parameter(self.model.lm_head.weight.clone())  # a packed copy, on a CPU
        self.tag, self.paused, self.adapters, self.cache = "default", False, {}, {}
        self.http = _Http(("127.0.0.1", self.port), _Handler)
        self.http.stand_in, self.port = self, self.http.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self.http.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.http.shutdown()
        self.http.server_close()
        with self.state:
            self.aborts += 1
            self.state.notify_all()

    def answer(self, path, body):
        if self.answers.get(path):
            raise RefusalError(*self.answers[path].pop(0))
        with self.state, torch.no_grad():
            self.state.notify_all()
            self.calls.append(name := path.rpartition("/")[2])
            if self.asleep and name != "wake_up":
                self.calls_while_asleep.append(name)
            return getattr(self, f"on_{name}")(**body)

    def on_models(self):
        base = {"id": self.folder, "root": self.folder, "parent": None, "max_model_len": self.context}
        return {"data": [base, *({"id": name, "parent": self.folder} for name in self.adapters)]}

    def on_detokenize(self, model, tokens):
        return {"prompt": self.tokenizer.decode(tokens)}

    def on_completions(self, model, prompt, max_tokens, prompt_logprobs):
        assert (max_tokens, prompt_logprobs) == (1, 0)
        if model != self.folder:
            raise RefusalError(404, {"error": {"message": f"The model `{model}` does not exist."}})
        if len(prompt) >= self.context:
            raise RefusalError(400, {"error": {"message": "The prompt is longer than the maximum model length."}})
        rows = self.model(input_ids=torch.tensor([prompt])).logits[0].float().log_softmax(-1)
        listed = [{token: {"logprob": float(row[token])}} for row, token in zip(rows, prompt[1:], strict=False)]
        return {"choices": [{"prompt_logprobs": [None, *listed]}]}

    def on_server_info(self):
        settings = {
            "model_config": {"dtype": f"torch.{self.dtype}", "hf_overrides": self.hf_overrides},
            "scheduler_config": {"max_num_seqs": self.sequences, "enable_chunked_prefill": self.chunks},
            "device_config": {"device": self.device},
            "parallel_config": {"data_parallel_size": 1, "pipeline_parallel_size": self.pipeline_parallel},
            "lora_config": {"max_lora_rank": self.lora_rank} if self.lora_rank else None,
        }
        return {"vllm_config": settings}

    def on_weight_info(self):
        return {"weight_version": self.tag}

    def on_update_weight_version(self, new_version):
        self.tag = new_version

    def on_pause(self):
        self.paused, self.aborts, self.hold_at = True, self.aborts + 1, None

    def on_resume(self):
        self.paused = False

    def on_sleep(self):
        self.on_pause()
        self.cache.clear()
        self.asleep = True

    def on_wake_up(self):
        self.asleep = self.paused = False

    def on_reset_prefix_cache(self):
        self.cache.clear()
        return {"success": True}

    def on_collective_rpc(self, method, kwargs):
        assert method == "reload_weights"
        model, source = self.model or plain_model(self.folder), kwargs["weights_path"]
        files = list(Path(source).glob("*.safetensors")) if self.sees_files or source == self.folder else []
        self.model = None  # until a reload succeeds, a request kills it
        if not files:
            self.unread_failures += self.tensor_parallel * self.pipeline_parallel - 1
            raise RefusalError(500, {"error": {"message": "Repo id must be in the form 'repo_name'"}})
        weights = {name: weight for file in files for name, weight in load_file(file).items()}
        assert weights.keys() <= model.state_dict().keys()
        model.load_state_dict({n: w for n, w in weights.items() if not any(s in n for s in self.skipped)}, strict=False)
        self.model = model
        if self.unread_failures:
            self.unread_failures -= 1
            raise RefusalError(500, {"error": {"message": "Worker failed with error 'Repo id must be in the form'"}})

    def on_load_lora_adapter(self, lora_name, lora_path):
        if lora_name in self.adapters or not self.sees_files:
            raise RefusalError(400 if self.sees_files else 404, {"error": {"message": "No adapter found"}})
        self.adapters[lora_name] = peft.PeftModel.from_pretrained(copy.deepcopy(self.model), lora_path)

    def on_unload_lora_adapter(self, lora_name):
        del self.adapters[lora_name]

    def on_generate(self, token_ids, sampling_params, model):
        self.before_generate()
        if self.paused and self.rejects_while_paused:
            raise RefusalError(503, {"error": {"message": "Generation is paused. Please retry after it resumes."}})
        if model is not None and model not in self.adapters:
            raise RefusalError(404, {"error": {"message": f"The model `{model}` does not exist."}})
        if len(token_ids) >= self.context:
            raise RefusalError(400, {"error": {"message": "The prompt is longer than the maximum model length."}})
        if self.chunks and sampling_params.get("seed") is not None:
            raise RefusalError(500, {"error": {"message": "CPU Generator does not use offset"}})
        self.requests.append(tuple(token_ids))
        network, aborts = self.adapters.get(model, self.model), self.aborts
        generator = torch.Generator().manual_seed(sampling_params.get("seed") or len(self.requests))
        tokens, positions, tags, reason = [], [], [], None
        while reason is None:
            self.held += 1
            self.state.wait_for(lambda: self.aborts > aborts or not (self.paused or self.hold_at == len(tokens)))
            self.held -= 1
            if self.aborts > aborts:
                reason = "abort"
                break
            ids = (*token_ids, *tokens)
            if (model, ids) not in self.cache:
                self.cache[model, ids] = network(input_ids=torch.tensor([ids])).logits[0, -1:].float()
            token, position = self._draw(self.cache[model, ids], sampling_params, generator)
            tokens.append(token), positions.append(position), tags.append({"version": self.tag})
            text = self.tokenizer.decode(tokens)
            if token in sampling_params.get("stop_token_ids", ()) or any(
                string in text for string in sampling_params.get("stop", ())
            ):
                reason = "stop"
            elif len(tokens) == sampling_params["max_tokens"] or len(ids) + 1 == self.context:
                reason = "length"
        choice = {"token_ids": tokens, "logprobs": {"content": positions}, "weight_versions": tags}
        return {"choices": [choice | {"finish_reason": reason}]}

    def _draw(self, logits, parameters, generator):
        filtered = logits / (parameters["temperature"] or 1)
        if parameters["top_k"]:
            filtered = TopKLogitsWarper(parameters["top_k"])(None, filtered)
        if parameters["top_p"] < 1:
            filtered = TopPLogitsWarper(parameters["top_p"])(None, filtered)
        token = int(
            filtered.softmax(-1).multinomial(1, generator=generator) if parameters["temperature"] else filtered.argmax()
        )
        reported = (filtered if self.processed else logits)[0].log_softmax(-1).clamp(min=-9999)
        asked = parameters.get("logprob_token_ids") or reported.topk(parameters["logprobs"]).indices.tolist()
        listed = list(dict.fromkeys([token, *asked]))[: max(parameters["logprobs"], 1)]
        top = [{"token_id": each, "logprob": float(reported[each])} for each in listed]
        return token, {"token_id": token, "logprob": float(reported[token]), "top_logprobs": top}


class _Http(ThreadingHTTPServer):
    request_queue_size, block_on_close = 1024, False


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.stand_in.headers.append(self.headers)
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        try:
            status, answer = 200, self.server.stand_in.answer(self.path.partition("?")[0], body)
        except RefusalError as refusal:
            status, answer = refusal.args
        with suppress(ConnectionError):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(answer if isinstance(answer, bytes) else json.dumps(answer).encode())

    def do_POST(self):
        self.do_GET()

    def log_message(self, *_):
        pass
