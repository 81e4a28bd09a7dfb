package simulation

import (
	"context"
	"encoding/base64"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// etcdWrite is a call of clientv3's on a key of its own. Its answer, if it gets one, shows whether it ran twice.
type etcdWrite func(_ context.Context, _ *clientv3.Client, key string, _ clientv3.LeaseID) (once bool, err error)

var etcdWrites = map[string]etcdWrite{
	"put": func(ctx context.Context, client *clientv3.Client, key string, _ clientv3.LeaseID) (bool, error) {
		put, err := client.Put(ctx, key, "new", clientv3.WithPrevKV())
		return err == nil && put.PrevKv.Version == 1, err
	},
	"create": func(ctx context.Context, client *clientv3.Client, key string, _ clientv3.LeaseID) (bool, error) {
		absent := clientv3.Compare(clientv3.CreateRevision(key+"/lock"), "=", 0)
		txn, err := client.Txn(ctx).If(absent).Then(clientv3.OpPut(key+"/lock", "mine")).Commit()
		return err == nil && txn.Succeeded, err
	},
	"delete": func(ctx context.Context, client *clientv3.Client, key string, _ clientv3.LeaseID) (bool, error) {
		deleted, err := client.Delete(ctx, key)
		return err == nil && deleted.Deleted == 1, err
	},
	"revoke": func(ctx context.Context, client *clientv3.Client, _ string, lease clientv3.LeaseID) (bool, error) {
		_, err := client.Revoke(ctx, lease) // a second one finds no lease
		return err == nil, err
	},
}

// The leader logs each write while its followers are frozen, and they commit it when they wake. By then the member
// has given the caller up, and a client that sent the write again would have it applied twice.
func TestClientv3WritesApplyAtMostOnceAcrossALossOfQuorum(t *testing.T) {
	const outage = 10 * time.Second
	simulate(t, sized(3), func(t *testing.T, c cluster) {
		proxy, _ := c.StartProxy("job")
		leader := c.Leader()
		clients := map[string]*clientv3.Client{"member": c.clientv3To(leader.Endpoint), "proxy": c.clientv3To(proxy)}
		ctx, begin := c.Context(), make(chan struct{})

		var calls, refusals sync.WaitGroup
		for route, client := range clients {
			lease, err := client.Grant(ctx, 600)
			require.NoError(t, err)
			for name, write := range etcdWrites {
				key := route + "/" + name
				_, err := client.Put(ctx, key, "old")
				require.NoError(t, err)
				calls.Go(func() {
					<-begin
					once, err := write(ctx, client, key, lease.ID)
					if route == "member" {
						assert.ErrorIs(t, err, rpctypes.ErrTimeoutDueToConnectionLost, "%s: once: %v", key, once)
					} else {
						assert.True(t, once, "%s: a proxy holds the write until it can answer: %v", key, err)
					}
				})
			}
		}
		refusals.Go(func() {
			<-begin
			body := fmt.Sprintf(`{"key": %q}`, base64.StdEncoding.EncodeToString([]byte("json")))
			url := "http://" + leader.Endpoint + "/v3/kv/put"
			req, _ := http.NewRequestWithContext(ctx, http.MethodPost, url, strings.NewReader(body))
			if resp, err := c.httpClient().Do(req); assert.NoError(t, err) {
				resp.Body.Close()
				assert.Equal(t, http.StatusInternalServerError, resp.StatusCode,
					"Patroni sends a write again after 503 and 504")
			}
		})

		var resumes []func()
		for _, follower := range c.Others(leader) {
			resumes = append(resumes, follower.Freeze())
		}
		close(begin)
		time.Sleep(outage)
		refusals.Wait()
		for _, resume := range resumes {
			resume()
		}
		calls.Wait()

		for route, client := range clients {
			// This write follows, in its session, all that the outage held up.
			_, err := client.Put(ctx, "last", "")
			require.NoError(t, err)
			got, err := client.Get(ctx, route+"/put")
			require.NoError(t, err)
			assert.LessOrEqual(t, got.Kvs[0].Version, int64(2), route)
		}
	})
}
