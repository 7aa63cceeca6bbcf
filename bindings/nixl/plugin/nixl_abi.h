// The binary interface between NIXL and a backend, as far as Towline needs it. Only the order and the
// types of fields and virtual functions matter, so the names here are our own.
//
// NIXL checks none of this. `src/version.rs` lists the releases that it has been tested against.
#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#if !defined(__GLIBCXX__) || !_GLIBCXX_USE_CXX11_ABI || defined(_GLIBCXX_DEBUG)
#error "NIXL's wheels use libstdc++ with its C++11 ABI, and the plugin must use the same"
#endif

namespace nixl_abi {

// `src/status.rs` has the other values.
enum Status : int { SUCCESS = 0, NOT_SUPPORTED = -9 };
enum MemoryType : unsigned { DRAM, VRAM };
enum Operation : unsigned { READ, WRITE };

using Text = std::string;
using Options = std::unordered_map<Text, Text>;
using MemoryTypes = std::vector<MemoryType>;
// Each is the sender's name and its message.
using Notifications = std::vector<std::pair<Text, Text>>;
// NIXL stores and compares these two, but never follows them.
using Metadata = std::uintptr_t;
struct Request;

struct Range {
    std::uint64_t address, length, device;
};

struct Registration {
    Range range;
    Text metadata;
};

struct Block {
    Range range;
    Metadata metadata;
};

struct BlockList {
    const void *vtable;
    MemoryType type;
    std::vector<Block> blocks;
};

struct PostOptions {
    Text notification;
    bool notifies;
};

struct StartOptions {
    Text agent, type;
    Options *options;
    bool has_progress_thread;
    std::uint64_t progress_delay;
    // It is 0 if NIXL takes no lock.
    int thread_sync;
    bool has_telemetry;
};

// NIXL reads these fields itself.
class Backend {
    struct TelemetryEvent {
        std::uint32_t type;
        std::uint64_t value;
    };

    Text type_;
    Options options_;
    std::vector<TelemetryEvent> events_;
    std::mutex events_lock_;
    [[maybe_unused]] bool has_failed_ = false;
    Text agent_;
    [[maybe_unused]] bool has_telemetry_;

public:
    explicit Backend(const StartOptions &start)
        : type_(start.type), options_(*start.options), agent_(start.agent), has_telemetry_(start.has_telemetry) {}

    virtual ~Backend() = default;
    virtual bool reaches_peers() const { return true; }
    virtual bool reaches_itself() const { return true; }
    virtual bool notifies() const { return true; }
    virtual MemoryTypes memory_types() const = 0;
    virtual Status register_memory(const Registration &, const MemoryType &, Metadata &) = 0;
    virtual Status deregister_memory(Metadata) = 0;
    virtual Status connect(const Text &agent) = 0;
    virtual Status disconnect(const Text &agent) = 0;
    virtual Status unload_memory(Metadata) = 0;
    virtual Status prepare(const Operation &, const BlockList &local, const BlockList &remote, const Text &agent,
                           Request *&, const PostOptions *) const = 0;
    virtual Status post(const Operation &, const BlockList &local, const BlockList &remote, const Text &agent,
                        Request *&, const PostOptions *) const = 0;
    virtual Status check(Request *) const = 0;
    virtual Status release(Request *) const = 0;
    // Views are for transfers that a GPU kernel starts. A function may ignore its trailing arguments.
    virtual Status view_remote_memory() const { return NOT_SUPPORTED; }
    virtual Status view_local_memory() const { return NOT_SUPPORTED; }
    virtual void release_view() const {}
    virtual Status describe_memory(Metadata, Text &) const = 0;
    virtual Status describe_agent(Text &) const = 0;
    virtual Status load_agent(const Text &agent, const Text &description) = 0;
    virtual Status load_memory(const Registration &, const MemoryType &, const Text &agent, Metadata &) = 0;
    virtual Status load_own_memory(Metadata, Metadata &) = 0;
    virtual Status take_notifications(Notifications &) = 0;
    virtual Status notify(const Text &agent, const Text &message) const = 0;
    virtual Status query_storage() const { return NOT_SUPPORTED; }
    virtual Status estimate_cost() const { return NOT_SUPPORTED; }
};

struct Plugin {
    int interface_version;
    Backend *(*create)(const StartOptions *);
    void (*destroy)(Backend *);
    const char *(*name)();
    const char *(*version)();
    Options (*options)();
    MemoryTypes (*memory_types)();
};

} // namespace nixl_abi
