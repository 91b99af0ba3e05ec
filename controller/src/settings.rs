//! The controller's settings. Flags set their defaults, and `drystone config set` overrides those.

use std::collections::BTreeMap;
use std::time::Duration;

use bytesize::ByteSize;
use drystone_protocol::operations::Setting;
use drystone_protocol::{Table, limits};

/// `SETTING_SPECS` describes each field that can be set by name.
#[derive(Clone, Debug)]
pub struct ControllerSettings {
    /// The table that is created with the cluster. Its partition count is the default for later tables.
    pub first_table: Table,
    pub rebalance_delay: Duration,
    pub launch_timeout: Duration,
    pub min_active_replicas: usize,
    /// `None` means `auto`: the host count of the largest zone, or half the hosts if there is only one zone.
    pub max_offline_hosts: Option<usize>,
    pub moves_per_host: usize,
    pub moves_per_cluster: usize,
    /// In bytes per second.
    pub transfer_rate: u64,
    /// In bytes.
    pub min_free_disk: u64,
    pub backup_retention: Duration,
    pub feature_upgrade_delay: Duration,
    /// `None` means `auto`: the highest version that the controller and every host support.
    pub max_feature_version: Option<u32>,
}

/// The name, help text and accessors of one setting.
struct SettingSpec {
    name: &'static str,
    description: &'static str,
    get: fn(&ControllerSettings) -> String,
    set: fn(&mut ControllerSettings, &str) -> Result<(), String>,
}

const SETTING_SPECS: [SettingSpec; 11] = [
    SettingSpec {
        name: "rebalance-delay",
        description: "How long a silent host keeps its replicas. Its masters fail over immediately",
        get: |settings| humantime::format_duration(settings.rebalance_delay).to_string(),
        set: |settings, text| {
            settings.rebalance_delay = parse_duration(text)?;
            Ok(())
        },
    },
    SettingSpec {
        name: "launch-timeout",
        description: "How long a new instance has to become healthy, and how long replica placement waits for it",
        get: |settings| humantime::format_duration(settings.launch_timeout).to_string(),
        set: |settings, text| {
            settings.launch_timeout = parse_duration(text)?;
            Ok(())
        },
    },
    SettingSpec {
        name: "min-active-replicas",
        description: "A partition with fewer voters gets a new replica without waiting for rebalance-delay",
        get: |settings| settings.min_active_replicas.to_string(),
        set: |settings, text| {
            settings.min_active_replicas = parse_count(text, 1, limits::MAX_REPLICAS)?;
            Ok(())
        },
    },
    SettingSpec {
        name: "max-offline-hosts",
        description: "Maintenance mode begins when more hosts than this are offline. `auto` is the size of the largest zone",
        get: |settings| settings.max_offline_hosts.map_or("auto".to_owned(), |host_count| host_count.to_string()),
        set: |settings, text| {
            settings.max_offline_hosts = if text == "auto" { None } else { Some(parse_count(text, 0, 100_000)?) };
            Ok(())
        },
    },
    SettingSpec {
        name: "moves-per-host",
        description: "The maximum number of concurrent replica builds on one host",
        get: |settings| settings.moves_per_host.to_string(),
        set: |settings, text| {
            settings.moves_per_host = parse_count(text, 1, 1000)?;
            Ok(())
        },
    },
    SettingSpec {
        name: "moves-per-cluster",
        description: "The maximum number of concurrent replica builds in the cluster",
        get: |settings| settings.moves_per_cluster.to_string(),
        set: |settings, text| {
            settings.moves_per_cluster = parse_count(text, 1, 100_000)?;
            Ok(())
        },
    },
    SettingSpec {
        name: "transfer-rate",
        description: "The maximum bytes per second that one host transfers for backups and restores",
        get: |settings| ByteSize(settings.transfer_rate).to_string(),
        set: |settings, text| {
            settings.transfer_rate = parse_size(text)?;
            Ok(())
        },
    },
    SettingSpec {
        name: "min-free-disk",
        description: "A host with less free disk space is assigned no new replicas",
        get: |settings| ByteSize(settings.min_free_disk).to_string(),
        set: |settings, text| {
            settings.min_free_disk = parse_size(text)?;
            Ok(())
        },
    },
    SettingSpec {
        name: "backup-retention",
        description: "How far back a table can be restored. The newest two backups are always kept",
        get: |settings| humantime::format_duration(settings.backup_retention).to_string(),
        set: |settings, text| {
            settings.backup_retention = parse_duration(text)?;
            Ok(())
        },
    },
    SettingSpec {
        name: "feature-upgrade-delay",
        description: "How long every host must have run a new release before the feature version is raised",
        get: |settings| humantime::format_duration(settings.feature_upgrade_delay).to_string(),
        set: |settings, text| {
            settings.feature_upgrade_delay = parse_duration(text)?;
            Ok(())
        },
    },
    SettingSpec {
        name: "max-feature-version",
        description: "The feature version is not raised above this, so that a rollback stays possible. `auto` is no limit",
        get: |settings| settings.max_feature_version.map_or("auto".to_owned(), |version| version.to_string()),
        set: |settings, text| {
            settings.max_feature_version =
                if text == "auto" { None } else { Some(parse_count(text, 1, 100_000)? as u32) };
            Ok(())
        },
    },
];

impl ControllerSettings {
    pub fn new(first_table: Table) -> Self {
        Self {
            first_table,
            rebalance_delay: Duration::from_mins(5),
            launch_timeout: Duration::from_mins(10),
            min_active_replicas: 2,
            max_offline_hosts: None,
            moves_per_host: 4,
            moves_per_cluster: 64,
            transfer_rate: 250 << 20,
            min_free_disk: 1 << 30,
            backup_retention: Duration::from_secs(3 * 86_400),
            feature_upgrade_delay: Duration::from_mins(10),
            max_feature_version: None,
        }
    }

    /// Parses `value`, and assigns it to the setting called `name`.
    pub fn set(&mut self, name: &str, value: &str) -> Result<(), String> {
        let spec = find_spec(name)?;
        (spec.set)(self, value.trim()).map_err(|error| format!("{name} cannot be {value:?}: {error}"))
    }

    /// Formats the value of the setting called `name`.
    pub(crate) fn get(&self, name: &str) -> Result<String, String> {
        find_spec(name).map(|spec| (spec.get)(self))
    }

    /// Returns a copy with `overrides` applied. Ignores unknown or invalid ones, which a newer release may have stored.
    pub(crate) fn with_overrides(&self, overrides: &BTreeMap<String, String>) -> Self {
        let mut settings = self.clone();
        for (name, value) in overrides {
            settings.set(name, value).ok();
        }
        settings
    }

    pub(crate) fn list_settings(&self) -> Vec<Setting> {
        SETTING_SPECS
            .iter()
            .map(|spec| Setting {
                name: spec.name.to_owned(),
                value: (spec.get)(self),
                about: spec.description.to_owned(),
            })
            .collect()
    }
}

fn find_spec(name: &str) -> Result<&'static SettingSpec, String> {
    SETTING_SPECS.iter().find(|spec| spec.name == name).ok_or_else(|| {
        let valid_names = SETTING_SPECS.map(|spec| spec.name).join(", ");
        format!("{name:?} is not a setting: choose from {valid_names}")
    })
}

/// Parses a duration from 100 ms to 366 days.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let allowed_range = Duration::from_millis(100)..=Duration::from_secs(366 * 86_400);
    match humantime::parse_duration(text) {
        Ok(duration) if allowed_range.contains(&duration) => Ok(duration),
        _ => Err("expected a duration such as 30s or 15m, from 100ms to a year".to_owned()),
    }
}

/// Parses a size of at least 1 MiB, and returns it in bytes.
pub fn parse_size(text: &str) -> Result<u64, String> {
    match text.parse::<ByteSize>() {
        Ok(size) if size >= ByteSize::mib(1) => Ok(size.as_u64()),
        _ => Err("expected a size such as 512MiB or 4GiB, of at least 1MiB".to_owned()),
    }
}

fn parse_count(text: &str, min: usize, max: usize) -> Result<usize, String> {
    match text.parse::<usize>() {
        Ok(count) if (min..=max).contains(&count) => Ok(count),
        _ => Err(format!("expected an integer from {min} to {max}")),
    }
}
