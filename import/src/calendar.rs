//! The words in a date or a time, as `date` and Windows print them in the commonest languages.

use crate::stamp::Zone;

/// English, German, French, Spanish, Italian, Portuguese, Dutch and Russian.
const MONTHS: [&str; 12] = [
    "january januar jänner janvier enero gennaio janeiro januari января",
    "february februar février febrero febbraio fevereiro februari февраля",
    "march märz mrz mars marzo março maart mrt марта",
    "april avril abril aprile апреля",
    "may mai mayo maggio maio mei мая",
    "june juni juin junio giugno junho июня",
    "july juli juillet julio luglio julho июля",
    "august août agosto augustus августа",
    "september septembre septiembre settembre setembro сентября",
    "october oktober octobre octubre ottobre outubro октября",
    "november novembre noviembre novembro ноября",
    "december dezember décembre diciembre dicembre dezembro декабря",
];
const WEEKDAYS: &str = "monday tuesday wednesday thursday friday saturday sunday";
const FILLERS: [&str; 9] = ["t", "st", "nd", "rd", "th", "at", "de", "um", "uhr"];
const MORNING: [&str; 6] = ["am", "a.m", "a. m", "上午", "午前", "오전"];
const AFTERNOON: [&str; 6] = ["pm", "p.m", "p. m", "下午", "午後", "오후"];
/// Hours from UTC. Names that mean several zones, such as CST and IST, are left out.
const ZONES: [(i32, &[&str]); 13] = [
    (0, &["z", "utc", "gmt", "wet"]),
    (1, &["cet", "mez", "west", "bst"]),
    (2, &["cest", "mesz", "eet"]),
    (3, &["eest", "msk"]),
    (8, &["hkt", "sgt"]),
    (9, &["jst", "kst"]),
    (10, &["aest"]),
    (11, &["aedt"]),
    (-4, &["edt"]),
    (-5, &["est", "cdt"]),
    (-6, &["mdt"]),
    (-7, &["mst", "pdt"]),
    (-8, &["pst"]),
];

pub struct Words {
    pub month: Option<u32>,
    pub is_afternoon: Option<bool>,
    pub zone: Zone,
    /// How many words in Latin letters are none of a time's.
    pub others: usize,
}

impl Words {
    pub fn of(text: &str) -> Self {
        let mut words = Self { month: None, is_afternoon: None, zone: Zone::Local, others: 0 };
        if !text.contains(char::is_alphabetic) {
            return words;
        }
        let lower = text.to_lowercase();
        let has = |marks: &[&str]| marks[1..].iter().any(|mark| lower.contains(mark));
        words.is_afternoon = has(&AFTERNOON).then_some(true).or(has(&MORNING).then_some(false));
        let is_spelt_apart = words.is_afternoon.is_some();
        for word in text.split(|c: char| !c.is_alphabetic()).filter(|word| word.len() > usize::from(is_spelt_apart)) {
            words.add(word);
        }
        words
    }

    fn add(&mut self, word: &str) {
        let lower = word.to_lowercase();
        let is_long_enough = lower.chars().count() >= 3;
        let abbreviates = |names: &&str| is_long_enough && names.split(' ').any(|name| name.starts_with(&lower));
        if FILLERS.contains(&lower.as_str()) || abbreviates(&WEEKDAYS) {
        } else if let Some(month) = MONTHS.iter().position(abbreviates) {
            // The last one counts, since `mar` is also a Tuesday.
            self.month = Some(month as u32 + 1);
        } else if let Some((hours, _)) = ZONES.iter().find(|(_, names)| names.contains(&lower.as_str())) {
            self.zone = Zone::MinutesFromUtc(hours * 60);
        } else if lower == MORNING[0] || lower == AFTERNOON[0] {
            self.is_afternoon = Some(lower == AFTERNOON[0]);
        } else if (3..=4).contains(&word.len()) && word.ends_with('T') && word.bytes().all(|b| b.is_ascii_uppercase()) {
            self.zone = Zone::Unclear;
        } else if word.contains(|c: char| c.is_ascii_alphabetic()) {
            self.others += 1;
        }
    }
}
