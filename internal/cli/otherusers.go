package cli

import "github.com/muster/muster/internal/util/origin"

// noteOtherUsers is for a command whose own members would refuse other users if they could.
func noteOtherUsers(notify func(message string)) {
	if err := origin.CanCheckUsers(); err != nil {
		notify(err.Error())
	}
}
