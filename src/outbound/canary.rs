//! Divides new calls and sessions between an agent's canaries and its other instances.

/// A number below 100, drawn once for a call or a session.
#[derive(Clone, Copy)]
pub struct Lot(u8);

impl Default for Lot {
    fn default() -> Self {
        Self(fastrand::u8(..100))
    }
}

impl Lot {
    /// The same for every sidecar that has this digest, which is in hex.
    pub fn of_digest(digest: &str) -> Self {
        let number = digest.get(..8).and_then(|hex| u32::from_str_radix(hex, 16).ok());
        Self((number.unwrap_or_default() % 100) as u8)
    }

    /// The `canary` value of the instances that the lot falls to, given the values that there are.
    /// `None` stands for the instances that are no canaries.
    pub fn group(self, canaries: &[u8]) -> Option<u8> {
        let mut covered = 0u8;
        canaries.iter().copied().find(|percent| {
            covered = covered.saturating_add(*percent);
            self.0 < covered
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_value_gets_its_percentage_and_the_others_the_rest() {
        let share = |canaries: &[u8], group| {
            (0..100).filter(|lot| Lot(*lot).group(canaries) == group).count()
        };
        let groups = [Some(0), Some(5), Some(20), None];
        assert_eq!(groups.map(|group| share(&[0, 5, 20], group)), [0, 5, 20, 75]);
        assert_eq!([Some(60), Some(200), None].map(|group| share(&[60, 200], group)), [60, 40, 0]);
        assert_eq!(share(&[], None), 100);
    }
}
