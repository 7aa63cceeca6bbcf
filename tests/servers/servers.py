"""Starts vLLM and SGLang on the CPU, and routes a request from a prefill server to a decode one."""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import requests

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 16
PORTS = {"single": 8000, "prefill": 8100, "decode": 8200}
BOOTSTRAP_PORT = 8998
WORK = Path(os.environ["SERVERS"])
ENVIRONMENT = {
    "PYTHONPATH": str(Path(__file__).with_name("hooks")),
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    # Otherwise the first request compiles for 20 s.
    "TORCHDYNAMO_DISABLE": "1",
}


class RequestError(Exception):
    pass


class Server:
    """`interface` is "nixl" or "mooncake", or "none" for a single server."""

    def __init__(self, interface, role, faults, backend="TOWLINE"):
        self.interface, self.role, self.faults, self.backend = interface, role, faults, backend
        self.url = f"http://127.0.0.1:{PORTS[role]}"
        self.log = WORK / f"{type(self).__name__}-{interface}-{role}.log".lower()
        self.log.write_text("")
        self.start()

    def start(self):
        self.id = uuid.uuid4().hex
        command, variables = self.command()
        variables |= ENVIRONMENT | {"INTERFACE": self.interface, "FAULTS": str(self.faults)}
        variables["BACKEND"] = self.backend
        if self.interface == "nixl":
            asked = [sys.executable, "-m", "towline.nixl", "--under", WORK]
            variables["NIXL_PLUGIN_DIR"] = subprocess.check_output(asked, text=True).strip()
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                command, env=os.environ | variables, stdout=log, stderr=log, start_new_session=True
            )

    def wait_until_ready(self):
        while self.process.poll() is None:
            with contextlib.suppress(requests.RequestException):
                if requests.get(self.url + self.READY, timeout=5).ok:
                    return
            time.sleep(0.5)
        raise AssertionError(f"the server has exited: see {self.log}")

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.process.wait()

    def post(self, path, body, timeout):
        try:
            reply = requests.post(self.url + path, json=body, timeout=timeout)
        except requests.RequestException as error:
            raise RequestError(f"{self.role}: {error}") from error
        if not reply.ok:
            raise RequestError(f"{self.role}: {reply.text}")
        return reply.json()


def beside(first, second):
    """Runs both, and gives the result of the second."""
    with ThreadPoolExecutor(1) as pool:
        other, result = pool.submit(first), second()
        # Whether an answer is right does not depend on what became of the prefill server.
        other.exception()
    return result


class Vllm(Server):
    READY = "/health"

    def command(self):
        # Recomputing or a cached prefix would hide a broken transfer.
        flags = (
            f"serve {MODEL} --host 127.0.0.1 --port {PORTS[self.role]} --dtype float32"
            " --enforce-eager --max-model-len 1024 --max-num-seqs 8 --block-size 32"
            " --kv-cache-memory-bytes 268435456 --no-enable-prefix-caching"
        ).split()
        transfer = {
            "kv_role": "kv_producer" if self.role == "prefill" else "kv_consumer",
            "engine_id": self.id,
            "kv_buffer_device": "cpu",
            "kv_load_failure_policy": "fail",
        }
        if self.interface == "nixl":
            transfer["kv_connector"] = "NixlConnector"
            transfer["kv_connector_extra_config"] = {"backends": [self.backend]}
        else:
            transfer["kv_connector"] = "CpuMooncakeConnector"
            transfer["kv_connector_module_path"] = "cpu_connector"
        if self.role != "single":
            flags += ["--kv-transfer-config", json.dumps(transfer)]
        return [WORK / "env/bin/vllm", *flags], {
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(PORTS[self.role] + 1),
            "VLLM_MOONCAKE_BOOTSTRAP_PORT": str(BOOTSTRAP_PORT),
        }

    def complete(self, prompt, tokens, timeout, transfer):
        body = {"model": MODEL, "prompt": prompt, "max_tokens": tokens, "temperature": 0}
        body |= {"ignore_eos": True, "return_token_ids": True, "logprobs": 0}
        return self.post("/v1/completions", body | {"kv_transfer_params": transfer}, timeout)

    def answer(self, prompt, timeout, transfer=None):
        """The tokens and their log-probabilities."""
        [choice] = self.complete(prompt, TOKENS, timeout, transfer)["choices"]
        return choice["token_ids"], choice["logprobs"]["token_logprobs"]

    def answer_after(self, prefill, prompt, timeout):
        first = {"do_remote_decode": True, "do_remote_prefill": False}
        if self.interface == "nixl":
            reply = prefill.complete(prompt, 1, timeout, first)
            return self.answer(prompt, timeout, reply["kv_transfer_params"])
        both = {"transfer_id": uuid.uuid4().hex}
        second = {"do_remote_prefill": True, "remote_engine_id": prefill.id}
        second["remote_bootstrap_addr"] = f"http://127.0.0.1:{BOOTSTRAP_PORT}"
        return beside(
            lambda: prefill.complete(prompt, 1, timeout, both | first),
            lambda: self.answer(prompt, timeout, both | second),
        )


class Sglang(Server):
    READY = "/model_info"

    def command(self):
        flags = (
            f"--model-path {MODEL} --host 127.0.0.1 --port {PORTS[self.role]} --device cpu"
            " --dtype float32 --attention-backend torch_native --sampling-backend pytorch"
            " --grammar-backend none --max-total-tokens 4096 --max-running-requests 8"
            " --mem-fraction-static 0.3 --context-length 1024 --disable-overlap-schedule"
            " --disable-radix-cache --skip-server-warmup"
        )
        if self.role != "single":
            # The default backup pins memory with CUDA.
            flags += (
                f" --disaggregation-mode {self.role}"
                f" --disaggregation-transfer-backend {self.interface}"
                f" --disaggregation-bootstrap-port {BOOTSTRAP_PORT}"
                " --disaggregation-decode-retraction-backup cpu_tensor"
            )
        return [WORK / "sgenv/bin/python", "-m", "sglang.launch_server", *flags.split()], {
            "SGLANG_USE_CPU_ENGINE": "1",
            "SGLANG_HOST_IP": "127.0.0.1",
            "SGLANG_DISAGGREGATION_NIXL_BACKEND": self.backend,
        }

    def answer(self, prompt, timeout, **room):
        sampling = {"temperature": 0, "max_new_tokens": TOKENS, "ignore_eos": True}
        body = {"text": prompt, "return_logprob": True, "sampling_params": sampling}
        reply = self.post("/generate", body | room, timeout)
        if reply["meta_info"]["finish_reason"]["type"] == "abort":
            raise RequestError(f"{self.role}: {reply}")
        chances = reply["meta_info"]["output_token_logprobs"]
        return reply["output_ids"], [entry[0] for entry in chances]

    def answer_after(self, prefill, prompt, timeout):
        room = {"bootstrap_host": "127.0.0.1", "bootstrap_port": BOOTSTRAP_PORT}
        room["bootstrap_room"] = random.getrandbits(62)
        return beside(
            lambda: prefill.answer(prompt, timeout, **room),
            lambda: self.answer(prompt, timeout, **room),
        )
