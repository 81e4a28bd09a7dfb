package sessions

import (
	"errors"

	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Freeze returns the table's records. Results are shared, not copied.
func (t *Table) Freeze() []*logpb.Record {
	records := make([]*logpb.Record, 0, t.Len())
	for element := t.byUse.Front(); element != nil; element = element.Next() {
		s := sessionOf(element)
		records = append(records, &logpb.Record{Record: &logpb.Record_Session{Session: &logpb.Session{
			Serial: s.serial, Secret: s.secret, Acknowledged: s.acknowledged, UsedMs: s.usedAt, Fence: s.fence,
		}}})
		for _, r := range s.results {
			records = append(records, &logpb.Record{Record: &logpb.Record_Result{Result: r.reply}})
		}
	}
	return records
}

func (t *Table) LoadSession(r *logpb.Session) error {
	if t.bySerial[r.GetSerial()] != nil {
		return errors.New("a session appears twice")
	}
	t.bySerial[r.GetSerial()] = t.byUse.PushBack(&session{
		serial: r.GetSerial(), secret: r.GetSecret(), acknowledged: r.GetAcknowledged(), usedAt: r.GetUsedMs(),
		fence: r.GetFence(),
	})
	return nil
}

// LoadResult adds the next result of the session loaded last.
func (t *Table) LoadResult(reply *pb.Reply) error {
	if t.Len() == 0 {
		return errors.New("a result comes before any session")
	}
	t.keep(sessionOf(t.byUse.Back()), measure(reply))
	return nil
}
