package trial

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestAWorkersLostKeysDoNotHideItsReplacement(t *testing.T) {
	at := func(revision int64, liveness Liveness, value string) Entry {
		return Entry{Value: value, Liveness: liveness, revision: revision}
	}
	for name, c := range map[string]struct {
		status, address Entry
		want            Worker
	}{
		"a status after the loss":  {at(5, Unleased, "READY"), at(4, Lost, "old"), Worker{Status: "READY", Address: "old", Liveness: Unleased}},
		"a leased status":          {at(3, Live, "RUNNING"), at(4, Lost, "old"), Worker{Status: "RUNNING", Liveness: Live}},
		"an address after a loss":  {at(4, Lost, "RUNNING"), at(5, Live, "new"), Worker{Address: "new", Liveness: Live}},
		"an address before a loss": {at(4, Lost, "RUNNING"), at(3, Unleased, "a"), Worker{Status: "LOST", LastStatus: "RUNNING", Address: "a", Liveness: Lost}},
		"no status at all":         {Entry{}, at(4, Lost, "a"), Worker{Status: "LOST", Address: "a", Liveness: Lost}},
	} {
		assert.Equal(t, c.want, joinWorker("", c.status, c.address), name)
	}
}
