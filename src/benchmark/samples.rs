//! Order statistics, which one disturbed measurement hardly moves.

/// Measurements of one quantity, made by `collect`. With none, every statistic is NaN.
#[derive(Clone, Debug, PartialEq)]
pub struct Samples {
    sorted: Vec<f64>,
}

impl Samples {
    /// The middle measurement, or the higher of the middle two.
    pub fn median(&self) -> f64 {
        self.quantile(0.5)
    }

    /// The lowest measurement.
    pub fn min(&self) -> f64 {
        self.quantile(0.0)
    }

    /// The highest measurement.
    pub fn max(&self) -> f64 {
        self.quantile(1.0)
    }

    /// The measurement whose rank is nearest to `share` of the way from the lowest to the highest.
    /// It is NaN unless `share` is from 0 to 1.
    pub fn quantile(&self, share: f64) -> f64 {
        if self.sorted.is_empty() || !(0.0..=1.0).contains(&share) {
            return f64::NAN;
        }
        self.sorted[((self.sorted.len() - 1) as f64 * share).round() as usize]
    }
}

impl FromIterator<f64> for Samples {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Self {
        let mut sorted = Vec::from_iter(values);
        sorted.sort_by(f64::total_cmp);
        Self { sorted }
    }
}
