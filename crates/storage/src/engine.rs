//! The resources that all of a host's RocksDB instances share: the block cache, the memtable budget and the
//! background thread pools.

use std::num::NonZero;

use rust_rocksdb::{BlockBasedOptions, Cache, DBCompressionType, Env, LogLevel, Options, WriteBufferManager};

use crate::StoreError;

const MAX_MEMTABLE_BYTES: usize = 64 << 20;

pub struct StorageEngine {
    env: Env,
    block_cache: Cache,
    write_buffer_manager: WriteBufferManager,
}

impl StorageEngine {
    /// The memtable budget is half of `memory_bytes`, and is exceeded while flushes lag. Cached blocks use the rest.
    pub fn new(memory_bytes: usize) -> Result<Self, StoreError> {
        let core_count = std::thread::available_parallelism().map_or(1, NonZero::get) as i32;
        let mut env = Env::new()?;
        env.set_low_priority_background_threads((core_count / 2).max(1));
        env.set_high_priority_background_threads((core_count / 4).max(1));

        let block_cache = Cache::new_lru_cache(memory_bytes);
        let write_buffer_manager =
            WriteBufferManager::new_write_buffer_manager_with_cache(memory_bytes / 2, false, block_cache.clone());
        Ok(Self { env, block_cache, write_buffer_manager })
    }

    /// Returns the bytes used by memtables, and the bytes used by cached blocks.
    pub fn get_memory_usage(&self) -> (usize, usize) {
        let memtable_bytes = self.write_buffer_manager.get_usage();
        (memtable_bytes, self.block_cache.get_usage().saturating_sub(memtable_bytes))
    }

    /// Whether the active memtables exceed 3/4 of the memtable budget, so that the caller should flush the largest.
    /// Otherwise RocksDB would soon flush whichever instance is written next, however small its memtable is.
    pub fn needs_flush(&self) -> bool {
        let budget_bytes = self.write_buffer_manager.get_buffer_size();
        self.write_buffer_manager.get_mutable_memtable_memory_usage() > budget_bytes / 4 * 3
    }

    /// Whether memtables exceed 3/2 of their budget, so that writes must wait for flushes. Below that limit,
    /// memtables only evict cached blocks.
    pub fn should_stall_writes(&self) -> bool {
        self.write_buffer_manager.get_usage() > self.write_buffer_manager.get_buffer_size() / 2 * 3
    }

    pub(crate) fn build_db_options(&self) -> Options {
        let mut options = build_sst_options(Some(&self.block_cache));
        options.set_env(&self.env);
        options.set_write_buffer_manager(&self.write_buffer_manager);
        options.set_write_buffer_size(MAX_MEMTABLE_BYTES);
        options.set_max_write_buffer_number(4);
        // Weekly compaction removes expired and orphaned records even if there are too few to trigger a compaction.
        options.set_periodic_compaction_seconds(7 * 86_400);

        // RocksDB's defaults for these options suit one instance per host, not hundreds.
        options.set_arena_block_size(64 << 10);
        options.set_allow_fallocate(false);
        options.set_max_file_opening_threads(1);
        options.set_max_open_files(1024);
        options.set_max_manifest_file_size(4 << 20);
        options.set_stats_dump_period_sec(0);
        options.set_stats_persist_period_sec(0);
        options.set_log_level(LogLevel::Warn);
        options.set_keep_log_file_num(2);

        // The host log retains every entry that is only in a memtable.
        options.set_avoid_flush_during_shutdown(true);
        options
    }
}

/// Returns the options for reading and writing SST files.
pub(crate) fn build_sst_options(block_cache: Option<&Cache>) -> Options {
    let mut table_options = BlockBasedOptions::default();
    if let Some(block_cache) = block_cache {
        table_options.set_block_cache(block_cache);
    }
    table_options.set_bloom_filter(10.0, false);
    table_options.set_cache_index_and_filter_blocks(true);
    table_options.set_pin_l0_filter_and_index_blocks_in_cache(true);

    let mut options = Options::default();
    options.set_block_based_table_factory(&table_options);
    options.set_compression_type(DBCompressionType::Lz4);
    options
}
