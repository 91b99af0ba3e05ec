//! Parses the secrets file, and derives tokens and passwords from its keys.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};

const MAX_KEYS: usize = 8;
const MAX_FILE_BYTES: u64 = 16 << 10;

/// The keys in a secrets file, which has one on each line.
///
/// New secrets are derived from the first key. Secrets from the other keys are still accepted, which allows rotation.
#[derive(Clone, PartialEq)]
pub struct Keys(pub(crate) Vec<Key>);

#[derive(Clone, PartialEq)]
pub(crate) struct Key([u8; 32]);

/// The access that an API token grants.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Admin,
    /// Read-only access.
    Viewer,
}

impl Key {
    /// Returns a `blake3::Hash`, whose equality comparison takes constant time.
    pub fn derive_secret(&self, purpose: &str, name: &[u8]) -> blake3::Hash {
        blake3::keyed_hash(&self.0, &[purpose.as_bytes(), b"\0", name].concat())
    }

    fn derive_token(&self, role: Role) -> blake3::Hash {
        self.derive_secret("token", if role == Role::Admin { b"admin" } else { b"viewer" })
    }
}

impl Keys {
    /// Reads the secrets file at `path`. Fails if users other than its owner and group have any access to it.
    pub fn from_file(path: &Path) -> Result<Self> {
        let read_keys = || {
            let file = File::open(path)?;
            let mode = file.metadata()?.permissions().mode();
            ensure!(mode & 0o007 == 0, "its mode {:03o} gives all users access: run chmod 600 on it", mode & 0o777);

            let mut text = String::new();
            file.take(MAX_FILE_BYTES).read_to_string(&mut text).context("it is not UTF-8 text")?;
            Self::parse(&text)
        };
        read_keys().with_context(|| format!("cannot use the secrets file {}", path.display()))
    }

    /// Ignores a byte-order mark, blank lines and whitespace around each key.
    pub fn parse(text: &str) -> Result<Self> {
        let mut keys = Vec::new();
        let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
        for (line_number, line) in (1..).zip(lines) {
            if line.is_empty() {
                continue;
            }
            let is_valid = (32..=1024).contains(&line.len()) && line.bytes().all(|byte| byte.is_ascii_graphic());
            ensure!(
                is_valid,
                "line {line_number} is not one word of 32 to 1,024 ASCII characters, as `drystone secrets create` writes"
            );
            keys.push(Key(blake3::derive_key("drystone 2027 cluster key", line.as_bytes())));
        }

        ensure!((1..=MAX_KEYS).contains(&keys.len()), "it must have from 1 to {MAX_KEYS} keys, one on each line");
        Ok(Self(keys))
    }

    pub fn get_token(&self, role: Role) -> String {
        self.0[0].derive_token(role).to_string()
    }

    pub fn get_password(&self, table: &str) -> String {
        self.0[0].derive_secret("password", table.as_bytes()).to_string()
    }

    pub(crate) fn get_token_role(&self, token: &[u8]) -> Option<Role> {
        let token = blake3::Hash::from_hex(token).ok()?;
        [Role::Admin, Role::Viewer].into_iter().find(|role| self.0.iter().any(|key| key.derive_token(*role) == token))
    }

    pub(crate) fn is_password_valid(&self, table: &[u8], password: &[u8]) -> bool {
        let Ok(password) = blake3::Hash::from_hex(password) else { return false };
        self.0.iter().any(|key| key.derive_secret("password", table) == password)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn whitespace_and_a_byte_order_mark_do_not_change_a_key(
            key in "[!-~]{32,80}",
            prefix in "\u{feff}?[ \t\r\n]{0,3}",
            suffix in "[ \t\r\n]{0,3}",
        ) {
            let get_password = |text: &str| Keys::parse(text).unwrap().get_password("t");
            assert_eq!(get_password(&format!("{prefix}{key}{suffix}")), get_password(&key));
            assert!(Keys::parse(&format!("{key} {key}")).is_err());
            assert!(Keys::parse(&key[..31]).is_err());
        }
    }

    /// Clients store derived passwords, so the derivation must never change.
    #[test]
    fn password_derivation_is_stable() {
        assert_eq!(
            Keys::parse(&"k".repeat(32)).unwrap().get_password("default"),
            "a02f5d058e6365bd155083b2ea7f2cec0d2da3c4f85e831b1940a8e50536725b"
        );
    }

    #[test]
    fn a_secret_from_any_key_in_the_file_is_valid_only_for_its_own_purpose() {
        let old_key = "o".repeat(32);
        let new_key = "n".repeat(40);
        let old_keys = Keys::parse(&old_key).unwrap();
        let both_keys = Keys::parse(&format!("\u{feff}{new_key} \r\n\r\n{old_key}\r\n")).unwrap();
        let new_keys = Keys::parse(&new_key).unwrap();
        let is_valid =
            |keys: &Keys, table: &str, password: String| keys.is_password_valid(table.as_bytes(), password.as_bytes());

        assert!(is_valid(&both_keys, "a", old_keys.get_password("a")));
        assert!(is_valid(&both_keys, "a", new_keys.get_password("a")));
        assert!(!is_valid(&new_keys, "a", old_keys.get_password("a")));
        assert!(!is_valid(&both_keys, "b", new_keys.get_password("a")));
        assert!(!is_valid(&new_keys, "admin", new_keys.get_token(Role::Admin)));

        assert_eq!(both_keys.get_token_role(old_keys.get_token(Role::Viewer).as_bytes()), Some(Role::Viewer));
        assert_eq!(new_keys.get_token_role(new_keys.get_password("admin").as_bytes()), None);

        assert!(Keys::parse("").is_err());
        assert!(Keys::parse("short").is_err());
    }
}
