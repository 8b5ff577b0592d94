//! About how long a decode step takes, from what it reads. Nothing is timed, so a request takes the
//! same rounds, and breaks near ties the same way, in every run.

/// How a device's step slows down with its rows.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pace {
    /// What a step of several rows takes, as a multiple of one row's: so much, and more for each row.
    pub several: f32,
    pub each_row: f32,
    /// Whether pad rows cost as much as live ones.
    pub pads: bool,
    /// What the device could read in the time of a launch.
    pub launch_bytes: f32,
}

/// Times are in bytes: what the device could read meanwhile.
#[derive(Clone, Debug)]
pub(crate) struct Costs {
    pub pace: Pace,
    /// The weights that every step reads, and its launches.
    pub step: f32,
    /// All the experts, and the share of them that one row reads.
    pub experts: f32,
    pub expert_share: f32,
    /// One sequence's recurrent state.
    pub state: f32,
    /// For each group of layers, its window and a token's keys and values.
    pub caches: Vec<(usize, f32)>,
    /// One draft by a draft model or a draft head.
    pub draft: f32,
}

impl Costs {
    /// A step with `width` rows for each of some `sequences` of this `length`.
    pub fn of_step(&self, sequences: usize, width: usize, length: usize) -> f32 {
        let rows = sequences * width;
        let experts = self.experts * (1.0 - (1.0 - self.expert_share).powi(rows as i32));
        let caches = self.caches.iter();
        let cache: f32 = caches.map(|it| length.min(it.0) as f32 * it.1).sum();
        // A round reads the state once more, to commit it.
        let state = self.state * if width > 1 { 3.0 } else { 2.0 };
        self.step * self.slowdown(rows) + experts + rows as f32 * cache + sequences as f32 * state
    }

    pub fn of_draft(&self, sequences: usize) -> f32 {
        self.draft * self.slowdown(sequences)
    }

    fn slowdown(&self, rows: usize) -> f32 {
        let paid = match self.pace.pads {
            true => rows.next_power_of_two().max(8),
            false => rows,
        };
        match rows {
            1 => 1.0,
            _ => self.pace.several + self.pace.each_row * paid as f32,
        }
    }
}
