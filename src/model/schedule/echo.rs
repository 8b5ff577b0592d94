//! Whether a sequence is repeating its earlier text, which tells if n-gram drafts would be accepted.
//! The host finds that from the tokens that have arrived, so it costs the device nothing.

/// The tokens that a guess goes by.
const KEY_TOKENS: usize = 3;
const MOST_ENTRIES: usize = 1 << 19;
/// How much of the rate the latest token makes.
const LATEST_WEIGHT: f32 = 0.25;

#[derive(Default)]
pub(super) struct Echo {
    /// By a hash of some tokens: one more than the token that last followed them.
    followers: Vec<u32>,
    /// How many of the sequence's tokens it has taken in.
    seen: usize,
    rate: f32,
}

impl Echo {
    /// How often its guesses at the latest of the `tokens` were right. The sequence may grow to `longest`.
    pub fn rate(&mut self, tokens: &[u32], longest: usize) -> f32 {
        if self.followers.is_empty() {
            self.followers = vec![0; (4 * longest).min(MOST_ENTRIES).next_power_of_two()];
        }
        for window in tokens[self.seen.saturating_sub(KEY_TOKENS)..].windows(KEY_TOKENS + 1) {
            let mix = |hash: u64, token: &u32| {
                (hash ^ u64::from(*token)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
            };
            let hash = window[..KEY_TOKENS].iter().fold(1, mix) >> 40;
            let (entries, token) = (self.followers.len(), window[KEY_TOKENS] + 1);
            let guess = std::mem::replace(&mut self.followers[hash as usize % entries], token);
            self.rate += (f32::from(guess == token) - self.rate) * LATEST_WEIGHT;
        }
        self.seen = tokens.len();
        self.rate
    }
}
