"""A `TransferEngine` of either kind in a process of its own, with memory that a test can see."""

import ast

from support import Process

POOL = 1 << 20

PROGRAM = f"""
    import ctypes, importlib, os, sys
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    module = importlib.import_module(sys.argv[1])
    engine, pool = module.TransferEngine(), bytearray({POOL})
    base = ctypes.addressof(ctypes.c_char.from_buffer(pool))
    def fill(offset, data):
        pool[offset : offset + len(data)] = data
    for line in sys.stdin:
        print(repr(eval(line)), file=answers, flush=True)
"""


class Host:
    def __init__(self, process: Process):
        self.process = process
        self.base = self.ask("base")

    def ask(self, expression):
        self.process.tell(expression)
        return ast.literal_eval(self.process.hear())

    def __getattr__(self, method):
        return lambda *args, **kwargs: self.ask(f"engine.{method}(*{args}, **{kwargs})")

    def start(self, registered=POOL // 2):
        assert self.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
        assert self.register_memory(self.base, registered) == 0
        self.name = f"127.0.0.1:{self.get_rpc_port()}"
        return self

    def fill(self, offset, data):
        self.ask(f"fill({offset}, {data})")

    def holds(self, offset, length):
        return self.ask(f"bytes(pool[{offset}:][:{length}])")

    def log(self):
        """Ends it."""
        self.process.kill()
        return self.process.communicate()[1]
