"""llama.cpp's own HTTP server, as a program: python -m shrinklab.serving.llama_server FILE NAME PORT THREADS"""

import signal
import sys

import xllamacpp

SLOTS = 8
SLOT_TOKENS = 2048


def main(file: str, name: str, port: str, threads: str) -> None:
    options = xllamacpp.CommonParams()
    options.model.path, options.model_alias = file, {name}
    options.hostnames, options.port = ["127.0.0.1"], int(port)
    options.n_parallel, options.n_ctx, options.n_gpu_layers = SLOTS, SLOTS * SLOT_TOKENS, 0
    options.cpuparams.n_threads = options.cpuparams_batch.n_threads = int(threads)
    options.n_threads_http = 64
    options.cache_ram_mib = 0  # by default it keeps gigabytes of old conversations
    options.endpoint_metrics, options.endpoint_slots, options.ui = True, False, False
    options.cors_origins, options.cors_origins_explicit = "localhost", True  # other web pages get no answers
    server = xllamacpp.Server(options)
    print("Listening on", server.listening_address, flush=True)
    signal.pause()


if __name__ == "__main__":
    main(*sys.argv[1:])
