//! The command table: each data command's name, arity, key positions, flags and handler.

use bytes::Bytes;
use drystone_protocol::slot;
use foldhash::HashMap;

use super::cursor_cache::CursorCache;
use super::{Abort, Transaction, build_wrong_arity_error, bulk, check_arity, multi, scan, types};
use crate::{Reply, resp};

const MAX_NAME_BYTES: usize = 32;

/// Executes a command. It receives the arguments after the command name.
pub type CommandHandler = dyn Fn(&mut Transaction<'_>, &[Bytes]) -> Result<Reply, Abort> + Send + Sync;

/// Specifies which arguments of a command are keys. All keys must hash to the same slot.
#[derive(Clone, Copy, PartialEq)]
pub enum Keys {
    /// The first argument.
    First,
    /// The first two arguments.
    FirstTwo,
    /// Every argument.
    All,
    /// Alternating keys and values.
    Pairs,
    /// A count, followed by that many key-value pairs.
    CountedPairs,
    /// No keys. The first argument is a slot number, and the command executes on that slot's partition.
    Slot,
}

/// How the entry port merges the replies of a command that it has split across partitions.
#[derive(Clone, Copy)]
pub enum MergeStrategy {
    /// Adds the integer replies, as for `DEL`.
    Sum,
    /// Replies `OK` if every partition did, as for `MSET`.
    AllOk,
    /// Returns one element per key, in request order, as for `MGET`.
    ByKey,
}

/// The specification and handler of a data command.
pub struct Command {
    pub name: &'static str,
    pub arity: i32,
    pub keys: Keys,
    pub is_write: bool,
    /// The command depends on one host's in-memory state, such as scan cursors, so it cannot go to any replica.
    pub requires_master: bool,
    /// Only agents may send the command.
    pub is_internal: bool,
    /// `None` if the command cannot be split across partitions.
    pub merge_strategy: Option<MergeStrategy>,
    pub handler: Box<CommandHandler>,
}

/// The data commands that an agent serves. `Commands::default()` contains the built-in commands.
pub struct Commands {
    commands: Vec<Command>,
    index_by_name: HashMap<&'static [u8], usize>,
    pub(crate) cursor_cache: CursorCache,
}

impl Command {
    /// `name` must be lowercase. `arity` follows Redis: it includes the name, and a negative value is a minimum.
    ///
    /// `run` receives the arguments after the name. It may be called more than once for one request, so it must have
    /// no side effects outside the transaction. It runs on an event loop, so it must not block.
    ///
    /// # Panics
    ///
    /// If `name` has uppercase letters or is longer than 32 bytes, or if `arity` is -1, 0 or 1.
    pub fn new(
        name: &'static str,
        arity: i32,
        keys: Keys,
        run: impl Fn(&mut Transaction<'_>, &[Bytes]) -> Result<Reply, Abort> + Send + Sync + 'static,
    ) -> Self {
        assert!(
            name.len() <= MAX_NAME_BYTES && name == name.to_ascii_lowercase(),
            "invalid command name {name:?}: it must be lowercase and at most {MAX_NAME_BYTES} bytes long"
        );
        assert!(arity.abs() >= 2, "invalid arity {arity} for command {name:?}: it must include the name and a key");

        Self {
            name,
            arity,
            keys,
            is_write: true,
            requires_master: false,
            is_internal: false,
            merge_strategy: None,
            handler: Box::new(run),
        }
    }

    /// Declares that the command does not write. It then works on batch tables, and on followers after `READONLY`.
    #[must_use]
    pub fn read_only(self) -> Self {
        Self { is_write: false, ..self }
    }

    /// Marks the command as read-only, and excludes it from follower reads.
    pub(crate) fn read_only_on_master(self) -> Self {
        Self { requires_master: true, ..self.read_only() }
    }

    /// Hides the command from clients. Implies [`Self::read_only_on_master`].
    pub(crate) fn internal(self) -> Self {
        Self { is_internal: true, ..self.read_only_on_master() }
    }

    /// Allows the entry port to split the command across partitions.
    pub(crate) fn with_merge_strategy(self, merge_strategy: MergeStrategy) -> Self {
        Self { merge_strategy: Some(merge_strategy), ..self }
    }

    /// Returns the keys among `arguments`, whose first element is the command name.
    pub fn get_keys<'a>(&self, arguments: &'a [Bytes]) -> impl Iterator<Item = &'a Bytes> + use<'a> {
        let (first_index, step, max_key_count) = match self.keys {
            Keys::First => (1, 1, 1),
            Keys::FirstTwo => (1, 1, 2),
            Keys::All => (1, 1, usize::MAX),
            Keys::Pairs => (1, 2, usize::MAX),
            Keys::CountedPairs => {
                // With an invalid count, the request is routed by its first key and the handler reports the error.
                let pair_count = resp::parse_integer(&arguments[1])
                    .and_then(|count| usize::try_from(count).ok())
                    .filter(|count| (1..arguments.len() / 2).contains(count))
                    .unwrap_or(1);
                (2, 2, pair_count)
            }
            Keys::Slot => (1, 1, 0),
        };
        arguments[first_index..].iter().step_by(step).take(max_key_count)
    }

    /// Validates the request's arity and returns its slot, or `None` if its keys hash to different slots.
    pub fn get_slot(&self, arguments: &[Bytes]) -> Result<Option<u16>, Reply> {
        check_arity(self.name, self.arity, arguments.len())?;

        if self.keys == Keys::Slot {
            return match resp::parse_integer(&arguments[1]) {
                Some(slot) if (0..i64::from(slot::SLOT_COUNT)).contains(&slot) => Ok(Some(slot as u16)),
                _ => Err(Reply::error("ERR Invalid or out of range slot")),
            };
        }

        let mut slots = self.get_keys(arguments).map(|key| slot::get_key_slot(key));
        let first_slot = slots.next().ok_or_else(|| build_wrong_arity_error(self.name))?;
        Ok(slots.all(|slot| slot == first_slot).then_some(first_slot))
    }
}

impl Commands {
    /// Adds `command`, replacing any command with the same name.
    pub fn add(&mut self, command: Command) {
        let name = command.name.as_bytes();
        if let Some(&command_index) = self.index_by_name.get(name) {
            self.commands[command_index] = command;
        } else {
            self.index_by_name.insert(name, self.commands.len());
            self.commands.push(command);
        }
    }

    pub fn as_slice(&self) -> &[Command] {
        &self.commands
    }

    /// Returns the index in [`Self::as_slice`] of the command called `name`, ignoring case.
    pub fn find_index(&self, name: &[u8]) -> Option<usize> {
        let mut buffer = [0; MAX_NAME_BYTES];
        let lowercase_name = buffer.get_mut(..name.len())?;
        lowercase_name.copy_from_slice(name);
        lowercase_name.make_ascii_lowercase();
        self.index_by_name.get(&*lowercase_name).copied()
    }

    /// Like [`Self::find_index`], but excludes internal commands.
    pub fn find_public_index(&self, name: &[u8]) -> Option<usize> {
        self.find_index(name).filter(|command_index| !self.commands[*command_index].is_internal)
    }
}

impl Default for Commands {
    fn default() -> Self {
        let command_groups = [
            types::string::build_commands(),
            types::counter::build_commands(),
            types::generic::build_commands(),
            types::hash::build_commands(),
            scan::build_commands(),
            multi::build_commands(),
            bulk::build_commands(),
        ];

        let mut registry =
            Self { commands: Vec::new(), index_by_name: HashMap::default(), cursor_cache: CursorCache::default() };
        for command in command_groups.into_iter().flatten() {
            registry.add(command);
        }
        registry
    }
}
