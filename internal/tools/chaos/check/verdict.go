package check

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
)

// ErrInconclusive means that a history was neither accepted nor refuted.
var ErrInconclusive = errors.New("inconclusive")

// Verdict is the result of a check. Greater values are worse.
type Verdict int

const (
	Pass Verdict = iota
	Inconclusive
	Fail
)

func (v Verdict) String() string { return [...]string{"pass", "inconclusive", "fail"}[v] }

// Violation is a broken promise, with the calls that show it.
type Violation struct {
	Summary string
	History []Step
}

func (v *Violation) Error() string { return v.Summary }

func violation(history []Step, format string, args ...any) error {
	return &Violation{fmt.Sprintf(format, args...), history}
}

// Span is when a call was made, and when it returned.
type Span struct{ Called, Returned time.Duration }

func (s Span) describe(who string, offending bool, format string, args ...any) Step {
	return Step{Who: who, What: fmt.Sprintf(format, args...), Span: s, Offending: offending}
}

type Step struct {
	Who, What string
	// Request is the call in full, if What does not say it all.
	Request string
	Span
	// Offending is set for the steps that contradict the others.
	Offending bool
}

func (s Step) String() string {
	return strings.TrimSpace(
		fmt.Sprintf("%.4fs to %.4fs, %s: %s  %s", s.Called.Seconds(), s.Returned.Seconds(), s.Who, s.What, s.Request))
}

func tooFew(what string, got, needed int) error {
	return fmt.Errorf("%w: too few operations to tell: %d %s, and it takes %d", ErrInconclusive, got, what, needed)
}

// Finding is the result of checking one promise.
type Finding struct {
	Promise string
	Verdict Verdict
	// Detail is how much evidence a pass rests on, or else what went wrong.
	Detail  string
	History []Step
}

// Judge turns a check's result into a finding. evidence is the Detail of a pass.
func Judge(promise string, err error, evidence string) Finding {
	switch {
	case err == nil:
		return Finding{Promise: promise, Verdict: Pass, Detail: evidence}
	case errors.Is(err, ErrInconclusive):
		return Finding{
			Promise: promise, Verdict: Inconclusive,
			Detail: strings.TrimPrefix(err.Error(), ErrInconclusive.Error()+": "),
		}
	}
	finding := Finding{Promise: promise, Verdict: Fail, Detail: err.Error()}
	if shown, ok := errors.AsType[*Violation](err); ok {
		finding.History = shown.History
	}
	return finding
}

// Worst returns the verdict on a whole run. A run with no findings shows nothing.
func Worst(findings []Finding) Verdict {
	if len(findings) == 0 {
		return Inconclusive
	}
	return slices.MaxFunc(findings, func(a, b Finding) int { return int(a.Verdict - b.Verdict) }).Verdict
}

func (f Finding) String() string {
	var text strings.Builder
	fmt.Fprintf(&text, "%s: %s: %s", f.Verdict, f.Promise, f.Detail)
	for _, step := range f.History {
		mark := ' '
		if step.Offending {
			mark = '!'
		}
		fmt.Fprintf(&text, "\n %c %s", mark, step)
	}
	return text.String()
}
