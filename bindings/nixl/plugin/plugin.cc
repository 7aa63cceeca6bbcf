// The library that NIXL loads. It only turns C++ types into plain ones, for `src/abi.rs`.
//
// That half is in the Python package's native library, which lies beside this one. The two are apart so
// that a program without NIXL never loads the C++ runtime.

#include <dlfcn.h>

#include <climits>
#include <cstdio>
#include <cstdlib>

#include "nixl_abi.h"

using namespace nixl_abi;

namespace {

struct Agent;

struct Bytes {
    const char *start;
    std::size_t length;

    Bytes(const Text &text) : start(text.data()), length(text.size()) {}
    Text text() const { return {start, length}; }
};

// It must match `Functions` in `src/abi.rs`.
const struct Functions {
    Status (*check_version)(const char *library);
    Agent *(*create)(Bytes name, bool is_locked);
    void (*destroy)(Agent *);
    Bytes (*describe_agent)(Agent *);
    Status (*load_agent)(Agent *, Bytes name, Bytes description);
    Status (*disconnect)(Agent *, Bytes name);
    Status (*register_memory)(Agent *, const Range *, bool is_on_host, Metadata *);
    Status (*deregister_memory)(Agent *, Metadata);
    Status (*describe_memory)(Agent *, Metadata, char *descriptor);
    Status (*load_memory)(Agent *, const Range *, Bytes descriptor, Metadata *);
    Status (*unload_memory)(Agent *, Metadata);
    Status (*prepare)(Agent *, Bytes name, bool writes, const Block *local, const Block *remote, std::size_t count,
                      Request **);
    Status (*post)(Agent *, Request *, const Bytes *notification);
    Status (*check)(Agent *, Request *);
    Status (*release)(Agent *, Request *);
    Status (*notify)(Agent *, Bytes name, Bytes message);
    Status (*take_notifications)(Agent *, void *list, void (*add)(void *list, Bytes name, Bytes message));
} *rust;

constexpr std::size_t DESCRIPTOR_BYTES = 64;

MemoryTypes supported_memory() { return {DRAM, VRAM}; }

class Towline final : public Backend {
    Agent *agent_;

public:
    Towline(const StartOptions &start, Agent *agent) : Backend(start), agent_(agent) {}
    ~Towline() override { rust->destroy(agent_); }

    MemoryTypes memory_types() const override { return supported_memory(); }
    Status connect(const Text &) override { return SUCCESS; }
    Status disconnect(const Text &name) override { return rust->disconnect(agent_, name); }
    Status deregister_memory(Metadata id) override { return rust->deregister_memory(agent_, id); }
    Status unload_memory(Metadata id) override { return rust->unload_memory(agent_, id); }
    Status check(Request *request) const override { return rust->check(agent_, request); }
    Status release(Request *request) const override { return rust->release(agent_, request); }

    Status describe_agent(Text &description) const override {
        description = rust->describe_agent(agent_).text();
        return SUCCESS;
    }

    Status load_agent(const Text &name, const Text &description) override {
        return rust->load_agent(agent_, name, description);
    }

    Status register_memory(const Registration &memory, const MemoryType &type, Metadata &id) override {
        return rust->register_memory(agent_, &memory.range, type == DRAM, &id);
    }

    Status describe_memory(Metadata id, Text &descriptor) const override {
        descriptor.resize(DESCRIPTOR_BYTES);
        return rust->describe_memory(agent_, id, descriptor.data());
    }

    Status load_memory(const Registration &memory, const MemoryType &, const Text &, Metadata &id) override {
        return rust->load_memory(agent_, &memory.range, memory.metadata, &id);
    }

    Status load_own_memory(Metadata own, Metadata &id) override {
        id = own;
        return SUCCESS;
    }

    Status prepare(const Operation &operation, const BlockList &local, const BlockList &remote, const Text &name,
                   Request *&request, const PostOptions *) const override {
        if (local.blocks.size() != remote.blocks.size()) return NOT_SUPPORTED;
        return rust->prepare(agent_, name, operation == WRITE, local.blocks.data(), remote.blocks.data(),
                             local.blocks.size(), &request);
    }

    Status post(const Operation &, const BlockList &, const BlockList &, const Text &, Request *&request,
                const PostOptions *options) const override {
        if (!options || !options->notifies) return rust->post(agent_, request, nullptr);
        Bytes notification = options->notification;
        return rust->post(agent_, request, &notification);
    }

    Status notify(const Text &name, const Text &message) const override {
        return rust->notify(agent_, name, message);
    }

    Status take_notifications(Notifications &taken) override {
        // No exception may pass through Rust's frames.
        auto add = [](void *list, Bytes name, Bytes message) noexcept {
            static_cast<Notifications *>(list)->emplace_back(name.text(), message.text());
        };
        return rust->take_notifications(agent_, &taken, add);
    }
};

Backend *create(const StartOptions *start) {
    Agent *agent = rust->create(start->agent, start->thread_sync != 0);
    return agent ? new Towline(*start, agent) : nullptr;
}

Plugin plugin = {
    1,
    create,
    [](Backend *backend) { delete backend; },
    [] { return "TOWLINE"; },
    [] { return TOWLINE_VERSION; },
    [] { return Options{}; },
    supported_memory,
};

const char *library_at(const void *address) {
    Dl_info found{};
    return dladdr(address, &found) ? found.dli_fname : "";
}

} // namespace

extern "C" [[gnu::visibility("default")]] Plugin *nixl_plugin_init() {
    // The oldest libstdc++ that the wheel must start with has no std::filesystem.
    char own[PATH_MAX];
    std::string native = realpath(library_at(&plugin), own) ? own : "";
    native.replace(native.rfind('/') + 1, std::string::npos, "_native.abi3.so");
    void *library = dlopen(native.c_str(), RTLD_NOW);
    rust = static_cast<const Functions *>(library ? dlsym(library, "towline_nixl_functions") : nullptr);
    if (!rust) {
        std::fprintf(stderr, "Towline's NIXL plugin works only in a Python process: %s\n", dlerror());
        return nullptr;
    }
    return rust->check_version(library_at(__builtin_return_address(0))) == SUCCESS ? &plugin : nullptr;
}

extern "C" [[gnu::visibility("default")]] void nixl_plugin_fini() {}
