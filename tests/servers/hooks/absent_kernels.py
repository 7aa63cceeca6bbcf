"""SGLang imports `sgl_kernel`, which has no build for the CPU. Calling one of these raises."""

from importlib.machinery import ModuleSpec


class AbsentKernels:
    def find_spec(self, name, path=None, target=None):
        # SGLang has its own stand-in for that one module.
        if name.partition(".")[0] == "sgl_kernel" and name != "sgl_kernel.scalar_type":
            return ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        def attribute(name):
            if name.startswith("__"):
                raise AttributeError(name)

            def kernel(*arguments, **named):
                raise NotImplementedError(f"{module.__name__}.{name}")

            return kernel

        module.__getattr__ = attribute
