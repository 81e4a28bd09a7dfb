package disk

import (
	"path/filepath"
	"time"

	raftboltdb "github.com/hashicorp/raft-boltdb/v2"
	"go.etcd.io/bbolt"
)

// boltLockWait limits the wait for a file that another tool has locked.
const boltLockWait = time.Second

func newBolt(path string) (*raftboltdb.BoltStore, error) {
	options := &bbolt.Options{Timeout: boltLockWait, NoFreelistSync: true, FreelistType: bbolt.FreelistMapType}
	return raftboltdb.New(raftboltdb.Options{Path: path, BoltOptions: options, MsgpackUseNewTimeFormat: true})
}

func createBolt(path string) error {
	db, err := newBolt(path)
	if err != nil {
		return err
	}
	return db.Close()
}

// openBolt opens a file that must already exist.
func openBolt(path string) (db *raftboltdb.BoltStore, err error) {
	err = catchPanic(func() error {
		if err := checkBolt(path); err != nil {
			return err
		}
		db, err = newBolt(path)
		return err
	})
	if err != nil {
		return nil, unreadable(filepath.Base(path), err)
	}
	return db, nil
}
