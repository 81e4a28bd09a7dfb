package access

import (
	"crypto/sha256"
	"errors"
	"iter"

	logpb "github.com/muster/muster/proto/muster/log/v1"
)

// Freeze returns the table's current snapshot records. Its cost does not grow with the number of tokens.
func (t *Table) Freeze() iter.Seq[*logpb.Record] {
	var head []*logpb.AccessRecord
	if t.revision > 1 {
		head = append(head, &logpb.AccessRecord{Record: &logpb.AccessRecord_Settings_{
			Settings: &logpb.AccessRecord_Settings{Enabled: t.enabled, Revision: t.revision},
		}})
	}
	for _, role := range byName(t.roles) {
		head = append(head, &logpb.AccessRecord{Record: &logpb.AccessRecord_Role{Role: role}})
	}
	var users []user
	for _, u := range byName(t.users) {
		users = append(users, *u)
	}
	return func(yield func(*logpb.Record) bool) {
		more := true
		emit := func(r *logpb.AccessRecord) {
			more = more && yield(&logpb.Record{Record: &logpb.Record_Access{Access: r}})
		}
		for _, r := range head {
			emit(r)
		}
		for _, u := range users {
			emit(&logpb.AccessRecord{Record: &logpb.AccessRecord_User_{User: u.record}})
			for _, held := range u.tokens {
				emit(&logpb.AccessRecord{Record: &logpb.AccessRecord_Token{Token: &logpb.IssuedToken{
					User: u.record.GetName(), Digest: held.digest[:], ExpiresUnix: held.expiresUnix,
				}}})
			}
		}
	}
}

func (t *Table) Load(record *logpb.AccessRecord) error {
	switch r := record.GetRecord().(type) {
	case *logpb.AccessRecord_Settings_:
		t.enabled = r.Settings.GetEnabled()
		t.revision = r.Settings.GetRevision()
	case *logpb.AccessRecord_Role:
		t.roles[r.Role.GetName()] = r.Role
	case *logpb.AccessRecord_User_:
		u := &user{record: r.User}
		t.users[r.User.GetName()] = u
		t.computeRights(u)
	case *logpb.AccessRecord_Token:
		u := t.users[r.Token.GetUser()]
		if u == nil || len(r.Token.GetDigest()) != sha256.Size {
			return errors.New("a token is malformed, or comes before its user")
		}
		t.addToken(u, r.Token)
	default:
		return errors.New("an access record of an unknown kind")
	}
	return nil
}
