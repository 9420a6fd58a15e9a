#include "client/preload/rdma_cm.hpp"

#include <fcntl.h>
#include <netinet/in.h>
#include <rdma/rdma_user_cm.h>

#include <map>
#include <memory>
#include <thread>

#include "client/check/calls.hpp"
#include "client/check/limits.hpp"
#include "client/entry.hpp"
#include "client/lazy_array.hpp"
#include "client/link.hpp"
#include "client/preload/cm_ledger.hpp"

namespace pvroce::client::rdma_cm {
namespace {

struct EventChannel {
    Link link;
    u32 handle = 0;
    // Under the ProcessLock.
    Ledger ledger;
};

// What the hooks need to know of a descriptor without taking a lock.
struct Owner {
    // The process that opened a channel with this number, or 0.
    std::atomic<pid_t> process;
    std::atomic<dev_t> device;
    std::atomic<ino_t> inode;
};

// The kernel's usual ceiling.
constexpr u32 most_descriptors = 1U << 20;
constinit LazyArray<Owner, most_descriptors> owners;
// One more than the highest number that a channel has had.
constinit std::atomic<unsigned> numbers_used{0};

Owner* owner_of(int fd) {
    Owner* const owner = owners.find(static_cast<u32>(fd));
    return owner != nullptr && owner->process != 0 ? owner : nullptr;
}

// Under the ProcessLock. Never destroyed, because other threads may still be running when the program exits.
std::map<int, std::shared_ptr<EventChannel>>& channels() {
    static auto* const all = new std::map<int, std::shared_ptr<EventChannel>>;
    return *all;
}

std::shared_ptr<EventChannel> find_channel(int fd) {
    const ProcessLock lock;
    const auto found = channels().find(fd);
    return found != channels().end() ? found->second : nullptr;
}

// Where in a command the address for its response stands.
std::optional<std::size_t> response_field(u32 code) {
    switch (code) {
    case RDMA_USER_CM_CMD_CREATE_ID: return offsetof(rdma_ucm_create_id, response);
    case RDMA_USER_CM_CMD_DESTROY_ID:
    case RDMA_USER_CM_CMD_QUERY_ROUTE:
    case RDMA_USER_CM_CMD_INIT_QP_ATTR:
    case RDMA_USER_CM_CMD_GET_EVENT:
    case RDMA_USER_CM_CMD_JOIN_IP_MCAST:
    case RDMA_USER_CM_CMD_LEAVE_MCAST:
    case RDMA_USER_CM_CMD_MIGRATE_ID: return 0;
    default: return std::nullopt;
    }
}

template <class Response>
void reply_with(const Response& response, Extras& extras) {
    extras.reply_tail.assign(bytes_of(response).begin(), bytes_of(response).end());
}

int get_event(EventChannel& channel, int fd, Extras& extras) {
    // A child would take its parent's events.
    channel.link.check_not_forked();
    if (channel.link.is_inherited()) return disconnected;
    while (true) {
        u64 number = 0;
        const ssize_t size = read(fd, &number, sizeof number);
        if (size != sizeof number) return size < 0 ? errno : disconnected;
        const auto fetched = channel.link.call(abi::host::FetchCmEvent{number}, &extras);
        if (fetched || fetched.error() != EAGAIN) return fetched ? 0 : fetched.error();
    }
}

// For DESTROY_ID and LEAVE_MCAST, which withdraw events. So does MIGRATE_ID, but no thread may wait for them meanwhile.
int destroy(EventChannel& channel, u32 code, rdma_ucm_destroy_id command, Extras& extras) {
    // The thread that is to fetch the event may have been cancelled, so the wait has an end.
    constexpr u32 most_waits = 200;
    for (u32 waits = 0;; ++waits) {
        command.reserved = waits < most_waits ? abi::host::CmCommand::spares_a_fetch : 0;
        extras.tail = bytes_of(command);
        const auto outcome = channel.link.call(abi::host::CmCommand{code}, &extras);
        if (outcome || outcome.error() != EBUSY || waits == most_waits) return outcome ? 0 : outcome.error();
        std::this_thread::sleep_for(std::chrono::microseconds{500});
    }
}

int migrate(EventChannel& channel, const rdma_ucm_migrate_id& command, Extras& extras) {
    const auto old_fd = static_cast<int>(command.fd);
    const auto old = may_own(old_fd) ? find_channel(old_fd) : nullptr;
    const auto reported =
        old ? channel.link.call(abi::host::CmMigrate{command.id, old->handle}) : tl::unexpected{EINVAL};
    if (!reported) return reported.error();
    reply_with(*reported, extras);
    const ProcessLock lock;
    old->ledger.migrate(command.id, channel.ledger);
    return 0;
}

// Does what Linux does for the ids of a device that has been removed. Gives an errno or 0.
int answer_without_daemon(Ledger& ledger, u32 code, const u8* command, Extras& extras) {
    if (code == RDMA_USER_CM_CMD_DESTROY_ID) {
        reply_with(ledger.events_reported(load<rdma_ucm_destroy_id>(command).id), extras);
        return 0;
    }
    const auto removal = code == RDMA_USER_CM_CMD_GET_EVENT ? ledger.next_removal() : std::nullopt;
    if (removal) reply_with(*removal, extras);
    return removal ? 0 : disconnected;
}

// Keeps the ledger, and falls back on it. Takes and gives the command's errno or 0.
int settle(EventChannel& channel, u32 code, const u8* command, int error, Extras& extras) {
    // ENODEV is also a live daemon's answer to some other commands, but never to those that the ledger can answer.
    if ((error != 0 && error != disconnected) || channel.link.is_inherited()) return error;
    const ProcessLock lock;
    if (error != 0 && answer_without_daemon(channel.ledger, code, command, extras) != 0) return error;
    std::array<u8, std::max(sizeof(rdma_ucm_event_resp), sizeof(rdma_ucm_query_route_resp))> response{};
    std::copy_n(extras.reply_tail.begin(), std::min(response.size(), extras.reply_tail.size()), response.begin());
    channel.ledger.note(code, command, response.data());
    return 0;
}

// A profile may show the GID table in another layout than the daemon's.
void translate_gid_index(EventChannel& channel, u32 code, std::vector<u8>& response) {
    std::size_t at = offsetof(ib_uverbs_qp_attr, ah_attr.grh.sgid_index);
    if (code == RDMA_USER_CM_CMD_GET_EVENT) {
        at = offsetof(rdma_ucm_event_resp, param.ud.ah_attr.grh.sgid_index);
        const ProcessLock lock;
        if (at >= response.size() ||
            !channel.ledger.is_datagram(load<u32>(&response[offsetof(rdma_ucm_event_resp, id)])))
            return;
    } else if (code != RDMA_USER_CM_CMD_INIT_QP_ATTR || at >= response.size()) {
        return;
    }
    response[at] = check::shown_gid_index(response[at]);
}

int execute(EventChannel& channel, int fd, ConstBytes message) {
    if (message.size() < sizeof(rdma_ucm_cmd_hdr)) return EINVAL;
    const auto header = load<rdma_ucm_cmd_hdr>(message.data());
    // Larger than any command, and zero beyond this one's end.
    std::array<u8, 512> command{};
    if (header.in > std::min(command.size(), message.size() - sizeof header)) return EINVAL;
    std::memcpy(command.data(), &message[sizeof header], header.in);

    // A child may free what it has inherited, which is no mistake to tell the user of.
    if (header.cmd == RDMA_USER_CM_CMD_DESTROY_ID && channel.link.is_inherited()) return disconnected;
    Extras extras;
    int error = 0;
    if (header.cmd == RDMA_USER_CM_CMD_GET_EVENT) {
        error = get_event(channel, fd, extras);
        if (error == 0) check::on_event();
    } else if (header.cmd == RDMA_USER_CM_CMD_DESTROY_ID || header.cmd == RDMA_USER_CM_CMD_LEAVE_MCAST) {
        error = destroy(channel, header.cmd, load<rdma_ucm_destroy_id>(command.data()), extras);
    } else if (header.cmd == RDMA_USER_CM_CMD_MIGRATE_ID) {
        error = migrate(channel, load<rdma_ucm_migrate_id>(command.data()), extras);
    } else {
        if (header.cmd == RDMA_USER_CM_CMD_SET_OPTION) {
            const auto option = load<rdma_ucm_set_option>(command.data());
            store(command.data(), u64{0});
            if (option.optlen <= sizeof option.optval)
                std::memcpy(command.data(), std::bit_cast<const void*>(option.optval), option.optlen);
        }
        extras.tail = {command.data(), header.in};
        const auto outcome = channel.link.call(abi::host::CmCommand{header.cmd}, &extras);
        error = outcome ? 0 : outcome.error();
    }
    error = settle(channel, header.cmd, command.data(), error, extras);
    if (error == 0 && check::entries_for_each_gid() > 1) translate_gid_index(channel, header.cmd, extras.reply_tail);
    if (const auto field = response_field(header.cmd); field && error == 0) {
        std::memcpy(load<void*>(&command[*field]), extras.reply_tail.data(),
                    std::min<std::size_t>(header.out, extras.reply_tail.size()));
    }
    return error;
}

}  // namespace

// The number may have been closed and reused behind our back, by dup2(), close_range() or a bare system call.
bool may_own(int fd) {
    const Owner* const owner = owner_of(fd);
    return owner != nullptr && FileId::of(fd) == FileId{owner->device, owner->inode};
}

int open_channel(int flags) {
    const sanitizers::Unchecked unchecked;
    auto channel = std::make_shared<EventChannel>();
    Extras extras;
    const auto reply = channel->link.call(abi::host::OpenCm{abi::Runs::from_environment()}, &extras);
    const bool has_fd = reply && !extras.reply_fds.empty();
    Owner* const owner = has_fd ? owners.make(static_cast<u32>(extras.reply_fds[0].get())) : nullptr;
    if (owner == nullptr) {
        channel.reset();
        return minus_one(reply ? EMFILE : reply.error());
    }
    const ProcessLock lock;
    const int fd = extras.reply_fds[0].release();
    fcntl(fd, F_SETFL, flags & O_NONBLOCK);
    channel->handle = reply->handle;
    channels()[fd] = std::move(channel);
    const FileId file = FileId::of(fd);
    owner->device = file.device;
    owner->inode = file.inode;
    owner->process = getpid();
    numbers_used = std::max<unsigned>(numbers_used, fd + 1);
    return fd;
}

bool write_command(int fd, const void* data, std::size_t size, ssize_t& result) {
    const sanitizers::Unchecked unchecked;
    const auto channel = find_channel(fd);
    if (!channel) return false;
    // librdmacm leaves the padding of its commands unset, and MSan checks what write() has taken.
    sanitizers::mark_initialised(data, size);
    const int error = execute(*channel, fd, {static_cast<const u8*>(data), size});
    result = error != 0 ? minus_one(error) : static_cast<ssize_t>(size);
    return true;
}

void forget(unsigned first, unsigned last) {
    for (unsigned number = first; number <= last && number < numbers_used; ++number) {
        const auto fd = static_cast<int>(number);
        Owner* const owner = owner_of(fd);
        // A vfork() child has its own descriptors, but shares these tables with its parent.
        if (owner == nullptr || owner->process != getpid() || !may_own(fd)) continue;
        const sanitizers::Unchecked unchecked;
        const ProcessLock lock;
        owner->process = 0;
        channels().extract(fd);
    }
}

}  // namespace pvroce::client::rdma_cm
