//! Fault injection and group changes for a simulated cluster.

use std::time::Duration;

use drystone_protocol::HostId;

use crate::Simulation;
use crate::disk::MemoryDisk;

impl Simulation {
    /// Simulates a power failure. The host stays down until [`Self::restart_host`].
    pub fn crash_host(&mut self, host_id: &HostId) {
        self.env.checker.has_injected_fault = true;
        self.env.checker.crash_count += 1;
        if let Some(host) = self.hosts.get_mut(host_id) {
            host.crash(&mut self.env);
        }
    }

    /// Starts the host's agent if it is not running.
    pub fn restart_host(&mut self, host_id: &HostId) {
        if let Some(host) = self.hosts.get_mut(host_id).filter(|host| host.agent.is_none()) {
            host.start_agent(&mut self.env);
        }
    }

    /// Crashes the host, and restarts it immediately with the same id and an empty disk.
    pub fn wipe_host(&mut self, host_id: &HostId) {
        self.crash_host(host_id);
        if let Some(host) = self.hosts.get_mut(host_id) {
            host.disk = MemoryDisk::default();
            host.stores.clear();
            host.cluster = None;
        }
        self.restart_host(host_id);
    }

    /// Restarts the host with a release that supports feature versions up to `max_feature_version`.
    pub fn install_release(&mut self, host_id: &HostId, max_feature_version: u32) {
        self.crash_host(host_id);
        if let Some(host) = self.hosts.get_mut(host_id) {
            host.max_feature_version = max_feature_version;
        }
        self.restart_host(host_id);
    }

    /// Destroys the host permanently. The group replaces its instance.
    pub fn kill_host(&mut self, host_id: &HostId) {
        self.crash_host(host_id);
        self.hosts.remove(host_id);
        if let Ok(instance) = self.group.get_instance_mut(&host_id.0) {
            instance.running = false;
        }
    }

    /// Starts a graceful shutdown, as SIGTERM does, except that the agent never exits.
    pub fn request_shutdown(&mut self, host_id: &HostId) {
        if let Some(host) = self.hosts.get_mut(host_id)
            && let Some(agent) = &mut host.agent
        {
            agent.is_stopping = true;
        }
    }

    /// Defers all of the host's events for `duration`, as SIGSTOP would.
    pub fn pause_host(&mut self, host_id: &HostId, duration: Duration) {
        self.env.checker.has_injected_fault = true;
        if let Some(host) = self.hosts.get_mut(host_id) {
            host.paused_until = self.env.network.now + duration;
        }
    }

    /// Blocks fsyncs of the host's log for `duration`.
    pub fn stall_disk(&mut self, host_id: &HostId, duration: Duration) {
        self.env.checker.has_injected_fault = true;
        if let Some(host) = self.hosts.get_mut(host_id) {
            host.disk_stalled_until = self.env.network.now + duration;
        }
    }

    /// Drops all messages from `source` to `destination`. `None` is the controller.
    pub fn block_link(&mut self, source: Option<&HostId>, destination: Option<&HostId>) {
        self.env.checker.has_injected_fault = true;
        self.env.network.blocked_links.insert((source.cloned(), destination.cloned()));
    }

    /// Drops all messages between `host_id` and `peer`, in both directions. `None` is the controller.
    pub fn block_both_directions(&mut self, host_id: &HostId, peer: Option<&HostId>) {
        self.block_link(Some(host_id), peer);
        self.block_link(peer, Some(host_id));
    }

    /// Drops only the pings from `source` to `destination`, as while `source` is still reconnecting its heartbeats.
    pub fn block_pings(&mut self, source: &HostId, destination: &HostId) {
        self.env.checker.has_injected_fault = true;
        self.env.network.blocked_pings.insert((Some(source.clone()), Some(destination.clone())));
    }

    /// Blocks the host's links to every other host, but not its link to the controller.
    pub fn isolate_from_peers(&mut self, host_id: &HostId) {
        for peer in self.get_host_ids() {
            self.block_both_directions(host_id, Some(&peer));
        }
    }

    pub fn unblock_all_links(&mut self) {
        self.env.network.blocked_links.clear();
        self.env.network.blocked_pings.clear();
    }

    /// Sets the probability of each of three independent faults: a message is dropped, duplicated or delayed.
    pub fn set_network_fault_probability(&mut self, probability: f64) {
        self.env.checker.has_injected_fault = true;
        self.env.network.fault_probability = probability;
    }

    /// Sets the free disk space that every existing host reports. Each replica is reported as 1 GiB.
    pub fn set_free_bytes(&mut self, free_bytes: u64) {
        for host in self.hosts.values_mut() {
            host.free_bytes = free_bytes;
        }
    }

    pub fn scale_group(&mut self, host_count: usize) {
        self.group.resize(None, None, Some(host_count)).expect("host_count is within the group's size limits");
    }

    /// Acts as `TerminateInstanceInAutoScalingGroup`: the host keeps running until its termination hook completes.
    pub fn terminate_instance(&mut self, host_id: &HostId) {
        self.group.terminate_instance(&host_id.0, false).ok();
    }
}
