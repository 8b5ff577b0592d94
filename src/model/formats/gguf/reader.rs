//! Takes little-endian numbers and strings from the start of a file, and never allocates.

/// A vocabulary of 256,000 tokens and its merges take about 15 MiB.
pub(super) const MAX_HEADER_BYTES: usize = 64 << 20;

/// What is wrong with a file, to follow its name in a message.
pub(super) type Problem = String;

pub(super) struct Reader<'a> {
    file: &'a [u8],
    position: usize,
    /// Whether more was asked for than `file` has.
    pub(super) has_run_out: bool,
}

impl<'a> Reader<'a> {
    pub(super) fn new(file: &'a [u8]) -> Self {
        Self {
            file,
            position: 0,
            has_run_out: false,
        }
    }

    pub(super) fn position(&self) -> usize {
        self.position
    }

    /// All that has been taken since the position was `start`.
    pub(super) fn since(&self, start: usize) -> &'a [u8] {
        &self.file[start..self.position]
    }

    pub(super) fn bytes(&mut self, len: u64) -> Result<&'a [u8], Problem> {
        let start = self.position;
        let end = len.saturating_add(start as u64);
        if end > MAX_HEADER_BYTES as u64 {
            let limit = MAX_HEADER_BYTES >> 20;
            return Err(format!(
                "has a length that takes its header past the limit of {limit} MiB"
            ));
        }
        if end > self.file.len() as u64 {
            self.has_run_out = true;
            let len = self.file.len();
            return Err(format!("is cut off after {len} bytes, inside its header"));
        }
        self.position = end as usize;
        Ok(self.since(start))
    }

    pub(super) fn array<const N: usize>(&mut self) -> Result<[u8; N], Problem> {
        self.bytes(N as u64).map(bytemuck::pod_read_unaligned)
    }

    pub(super) fn u32(&mut self) -> Result<u32, Problem> {
        self.array().map(u32::from_le_bytes)
    }

    pub(super) fn u64(&mut self) -> Result<u64, Problem> {
        self.array().map(u64::from_le_bytes)
    }

    /// The bytes of a string, which follow their length.
    pub(super) fn string(&mut self) -> Result<&'a [u8], Problem> {
        let len = self.u64()?;
        self.bytes(len)
    }

    /// The name of a setting or a tensor.
    pub(super) fn name(&mut self) -> Result<&'a str, Problem> {
        const MAX_BYTES: usize = 1024;
        let name = str::from_utf8(self.string()?).ok();
        name.filter(|name| name.len() <= MAX_BYTES && !name.contains(char::is_control))
            .ok_or_else(|| format!("has a name that is not text of at most {MAX_BYTES} bytes"))
    }
}
