package clikit

import "github.com/muster/muster/internal/util/origin"

// NoteOtherUsers is for a command whose own members would refuse other users if they could.
func NoteOtherUsers(notify func(message string)) {
	if err := origin.CanCheckUsers(); err != nil {
		notify(err.Error())
	}
}
