//! One line of what `explain` prints.

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    Holds,
    Unknown,
    Broken,
}

/// What was found about one link of the chain.
pub struct Link {
    pub state: State,
    pub text: String,
}

impl Link {
    pub fn holds(text: impl Into<String>) -> Self {
        Self { state: State::Holds, text: text.into() }
    }

    pub fn unknown(text: impl Into<String>) -> Self {
        Self { state: State::Unknown, text: text.into() }
    }

    pub fn broken(text: impl Into<String>) -> Self {
        Self { state: State::Broken, text: text.into() }
    }

    pub fn holds_if(condition: bool, text: impl Into<String>) -> Self {
        if condition { Self::holds(text) } else { Self::broken(text) }
    }
}
