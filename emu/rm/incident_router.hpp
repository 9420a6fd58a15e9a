// Hands each data-path fault, explained, to whoever speaks for its client. For the control thread only.
#pragma once

#include <map>

#include "emu/base/fail.hpp"
#include "emu/base/rate_limit.hpp"
#include "emu/rm/cores.hpp"

namespace pvroce::rm {

class IncidentRouter {
public:
    using Listener = std::function<void(const std::string&)>;

    class Subscription {
    public:
        Subscription(IncidentRouter& router, Listener listener) : router_{router}, id_{++router.last_id_} {
            router_.listeners_[id_].listener = std::move(listener);
        }
        Subscription(const Subscription&) = delete;
        Subscription& operator=(const Subscription&) = delete;
        ~Subscription() { router_.listeners_.erase(id_); }

        // The client's id in incidents.
        [[nodiscard]] u64 id() const { return id_; }

    private:
        IncidentRouter& router_;
        u64 id_;
    };

    void route(const Incident& incident) {
        const auto found = listeners_.find(incident.client);
        if (found == listeners_.end() || !found->second.limit.allow()) return;
        found->second.listener(fmt::format("QP {}: {}", raw(incident.qpn), explain(incident.fault)));
    }

private:
    struct Entry {
        Listener listener;
        RateLimit limit;
    };

    std::map<u64, Entry> listeners_;
    u64 last_id_ = 0;
};

}  // namespace pvroce::rm
