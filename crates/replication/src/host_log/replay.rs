//! Replays the log at startup, and distinguishes a torn final write from corruption.

use std::collections::VecDeque;

use bytes::Bytes;

use super::catalog::{Catalog, RecordLocation};
use super::format::{self, FORMAT_VERSION, SEGMENT_HEADER_BYTES};
use super::{Disk, DiskFile, LogError, Segment};

type ReplayedLog<F> = (VecDeque<Segment<F>>, Catalog);

pub(super) fn replay_segments<D: Disk>(disk: &D) -> Result<ReplayedLog<D::File>, LogError> {
    let mut file_numbers = disk.list_files()?;
    file_numbers.sort_unstable();

    let mut segments: VecDeque<Segment<D::File>> = VecDeque::new();
    let mut catalog = Catalog::default();
    for &file_number in &file_numbers {
        let number = file_number as u32;
        let is_last_segment = file_numbers.last() == Some(&file_number);
        let corruption_error = |offset: usize| LogError::Corrupt { segment: number, offset: offset as u64 };
        if segments.back().is_some_and(|previous| previous.number + 1 != number) {
            return Err(corruption_error(0));
        }

        let file = disk.open(file_number)?;
        let mut bytes = vec![0; file.get_size()? as usize];
        file.read_at(0, &mut bytes)?;
        let bytes = Bytes::from(bytes);

        let mut valid_end = SEGMENT_HEADER_BYTES;
        match format::parse_segment_header(&bytes) {
            Some((FORMAT_VERSION, salt)) => {
                while let Some((records, frame_end)) = format::decode_frame(salt, &bytes, valid_end) {
                    for (offset, record) in records {
                        catalog.apply_record(&record, RecordLocation { segment: number, offset: offset as u32 });
                    }
                    valid_end = frame_end;
                }

                // A frame is written only after the previous frame is fsynced, so only the log's final frame can be
                // torn.
                if valid_end < bytes.len() && (!is_last_segment || has_frame_after(salt, &bytes, valid_end)) {
                    return Err(corruption_error(valid_end));
                }
            }
            Some((version, _)) => return Err(LogError::UnsupportedVersion(version)),
            None if bytes.len() > SEGMENT_HEADER_BYTES => return Err(corruption_error(0)),
            None => {}
        }

        if valid_end > SEGMENT_HEADER_BYTES {
            file.truncate(valid_end as u64)?;
            // If the process was killed, the frames that were just read may exist only in the page cache.
            file.sync()?;
            segments.push_back(Segment { number, file, size: valid_end as u64 });
        } else if is_last_segment {
            // The process exited while starting this segment, before it had written the frame of promises.
            disk.remove(file_number)?;
        } else {
            return Err(corruption_error(0));
        }
    }
    Ok((segments, catalog))
}

/// Whether `segment` has a valid frame header anywhere after `start_offset`.
fn has_frame_after(salt: u32, segment: &[u8], start_offset: usize) -> bool {
    (start_offset + 1..segment.len()).any(|offset| {
        let is_zeroed = format::parse_header(&segment[offset..]) == Some((0, 0));
        !is_zeroed && format::find_frame_end(salt, segment, offset).is_some()
    })
}
